#include "server/routes/responses/custom_input.h"

#include <algorithm>
#include <utility>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/strings.h"

namespace kbit::server {
namespace {

/// The length of the JSON escape that `text` starts with. A surrogate pair counts as one escape.
size_t json_escape_size(std::string_view text) {
  if (!text.starts_with("\\u")) return 2;
  const std::string digits = ascii_lower(text.substr(2, 2));
  const bool is_high_surrogate = digits >= "d8" && digits <= "db";
  return is_high_surrogate && (text.size() <= 6 || text[6] == '\\') ? 12 : 6;
}

}  // namespace

std::string CustomInputReader::read(std::string_view arguments) {
  if (stage_ == Stage::done) return {};
  held_ += arguments;
  if (stage_ == Stage::head) read_head();
  if (stage_ == Stage::string) return read_string();
  return stage_ == Stage::verbatim ? std::exchange(held_, {}) : std::string();
}

void CustomInputReader::read_head() {
  static const std::string kHead = fmt::format(R"({{"{}":")", kCustomInputKey);
  size_t matched = 0;
  for (size_t at = 0; at < held_.size(); ++at) {
    if (trim({&held_[at], 1}).empty()) continue;
    if (held_[at] != kHead[matched]) {
      stage_ = Stage::verbatim;
      return;
    }
    if (++matched == kHead.size()) {
      held_.erase(0, at + 1);
      stage_ = Stage::string;
      return;
    }
  }
}

std::string CustomInputReader::read_string() {
  std::string input;
  std::string_view rest = held_;
  while (!rest.empty() && rest[0] != '"') {
    const bool is_escape = rest[0] == '\\';
    const size_t size =
        is_escape ? json_escape_size(rest) : std::min(rest.find_first_of("\\\""), rest.size());
    if (size > rest.size()) break;
    const std::string_view part = rest.substr(0, size);
    const Json decoded =
        is_escape ? Json::parse(fmt::format("\"{}\"", part), nullptr, false) : Json();
    input += decoded.is_string() ? std::string_view(decoded.get_ref<const std::string&>()) : part;
    rest.remove_prefix(size);
  }
  if (rest.starts_with('"')) stage_ = Stage::done;
  held_.erase(0, held_.size() - rest.size());
  return input;
}

}  // namespace kbit::server
