#include "text/output/stop_strings.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/utf8.h"

namespace kbit::text {

void StopStrings::Search::advance(char byte) {
  while (matched > 0 && target[matched] != byte) matched = borders[matched - 1];
  if (target[matched] == byte) ++matched;
}

StopStrings::StopStrings(std::vector<std::string> strings) {
  for (std::string& string : strings) {
    if (string.empty()) {
      throw error("a stop string is empty, which would end every answer at once").cure("remove it");
    }
    utf8::require_valid(string, "a stop string");
    Search search{.target = std::move(string), .borders = {0}};
    for (size_t i = 1; i < search.target.size(); ++i) {
      search.advance(search.target[i]);
      search.borders.push_back(search.matched);
    }
    search.matched = 0;
    searches_.push_back(std::move(search));
  }
}

std::string StopStrings::push(std::string_view piece, bool may_stop) {
  if (match_) return {};
  for (const char byte : piece) {
    held_ += byte;
    size_t completed = 0;
    for (size_t i = 0; i < searches_.size(); ++i) {
      Search& search = searches_[i];
      search.advance(byte);
      if (search.matched < search.target.size()) continue;
      if (!may_stop) {
        search.matched = search.borders.back();
      } else if (search.matched > completed) {
        completed = search.matched;
        match_ = i;
      }
    }
    if (match_) {
      held_.resize(held_.size() - completed);
      return finish();
    }
  }
  size_t unsafe = 0;
  for (const Search& search : searches_) unsafe = std::max(unsafe, search.matched);
  std::string safe = held_.substr(0, held_.size() - unsafe);
  held_.erase(0, safe.size());
  return safe;
}

std::string StopStrings::finish() {
  for (Search& search : searches_) search.matched = 0;
  return std::exchange(held_, {});
}

}  // namespace kbit::text
