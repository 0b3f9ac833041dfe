#include "text/jinja/values/text.h"

#include <algorithm>

#include "base/utf8.h"

namespace kbit::jinja {

Character character_at(std::string_view text, size_t begin) {
  Sandbox::spend();
  const utf8::Character character = utf8::first(text.substr(begin));
  return {.code = character.code, .begin = begin, .end = begin + character.length};
}

Character character_before(std::string_view text, size_t end) {
  return character_at(text, utf8::floor_boundary(text, end - 1));
}

size_t count_characters(std::string_view text) {
  Sandbox::spend(text.size() / 16);
  return std::ranges::count_if(text, utf8::starts_character);
}

std::string encode(char32_t code) {
  std::string bytes;
  utf8::append(bytes, code);
  return bytes;
}

size_t Text::offset_of(size_t index) const {
  if (index >= length_) return size();
  if (length_ == size()) return index;
  size_t offset = 0;
  for (size_t seen = 0; seen < index;) {
    if (utf8::starts_character(bytes_[++offset])) ++seen;
  }
  Sandbox::spend(offset / 16);
  return offset;
}

Mark Text::mark_at(size_t offset) const {
  const std::span<const Run> rest = runs_from(offset);
  return !rest.empty() && rest.front().begin <= offset ? rest.front().mark : Mark{};
}

Mark Text::overall_mark() const {
  Sandbox::spend(runs_.size());
  return {.untrusted =
              std::ranges::any_of(runs_, [](const Run& run) { return run.mark.untrusted; })};
}

Text& Text::append(std::string_view bytes, Mark mark) {
  const size_t start = size();
  add_bytes(bytes, count_characters(bytes));
  add_run({.begin = start, .end = size(), .mark = mark});
  return *this;
}

Text& Text::append(const Text& other, size_t begin, size_t end) {
  const size_t start = size();
  const std::string_view bytes = other.view().substr(begin, end - begin);
  add_bytes(bytes, bytes.size() == other.size() ? other.length_ : count_characters(bytes));
  for (const Run& run : other.runs_from(begin)) {
    if (run.begin >= end) break;
    add_run({.begin = start + (std::max(run.begin, begin) - begin),
             .end = start + (std::min(run.end, end) - begin),
             .mark = run.mark});
  }
  return *this;
}

Text Text::slice(size_t begin, size_t end) const {
  Text part;
  part.append(*this, begin, end);
  return part;
}

void Text::add_bytes(std::string_view bytes, size_t length) {
  Sandbox::check_string_size(size() + bytes.size());
  Sandbox::spend();
  bytes_.append(bytes);
  length_ += length;
}

void Text::add_run(const Run& run) {
  if (run.begin == run.end || run.mark == Mark{}) return;
  if (!runs_.empty() && runs_.back().end == run.begin && runs_.back().mark == run.mark) {
    runs_.back().end = run.end;
  } else {
    runs_.push_back(run);
  }
}

std::span<const Text::Run> Text::runs_from(size_t offset) const {
  return {std::ranges::upper_bound(runs_, offset, {}, &Run::end), runs_.end()};
}

}  // namespace kbit::jinja
