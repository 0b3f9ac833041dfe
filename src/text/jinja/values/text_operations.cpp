#include "text/jinja/values/text_operations.h"

#include <algorithm>

#include "base/error.h"
#include "text/jinja/values/unicode.h"

namespace kbit::jinja {
namespace {

bool occurs_at(std::string_view text, std::string_view part, size_t offset) {
  Sandbox::spend_on_bytes(part.size());
  return text.substr(offset).starts_with(part);
}

template <class Predicate>
size_t skip_forward(std::string_view text, size_t offset, const Predicate& skips) {
  while (offset < text.size()) {
    const Character character = character_at(text, offset);
    if (!skips(character.code)) break;
    offset = character.end;
  }
  return offset;
}

template <class Predicate>
size_t skip_backward(std::string_view text, size_t offset, const Predicate& skips) {
  while (offset > 0) {
    const Character character = character_before(text, offset);
    if (!skips(character.code)) break;
    offset = character.begin;
  }
  return offset;
}

bool is_not_space(char32_t code) {
  return !is_space(code);
}

Texts split_from_left(const Text& text, const Text* separator, size_t max_cuts) {
  const std::string_view bytes = text.view();
  Texts parts;
  size_t begin = separator != nullptr ? 0 : skip_space(bytes, 0);
  while (parts.size() < max_cuts) {
    const size_t end = separator != nullptr ? find_first(bytes, separator->view(), begin)
                                            : skip_forward(bytes, begin, is_not_space);
    if (end >= bytes.size()) break;
    parts.push_back(text.slice(begin, end));
    begin = separator != nullptr ? end + separator->size() : skip_space(bytes, end);
  }
  if (separator != nullptr || begin < bytes.size()) {
    parts.push_back(text.slice(begin, bytes.size()));
  }
  return parts;
}

Texts split_from_right(const Text& text, const Text* separator, size_t max_cuts) {
  const std::string_view bytes = text.view();
  Texts parts;
  size_t end = separator != nullptr ? bytes.size() : trailing_space(bytes);
  while (parts.size() < max_cuts) {
    if (separator != nullptr) {
      const size_t cut = find_last(bytes.substr(0, end), separator->view());
      if (cut == kNotFound) break;
      parts.push_back(text.slice(cut + separator->size(), end));
      end = cut;
    } else {
      const size_t begin = skip_backward(bytes, end, is_not_space);
      if (begin == 0) break;
      parts.push_back(text.slice(begin, end));
      end = trailing_space(bytes.substr(0, begin));
    }
  }
  if (separator != nullptr || end > 0) parts.push_back(text.slice(0, end));
  std::ranges::reverse(parts);
  return parts;
}

}  // namespace

// The searches charge the sandbox for each candidate, since a search can take quadratic time.
size_t find_first(std::string_view text, std::string_view part, size_t from) {
  if (part.empty()) return from;
  size_t offset = text.find(part.front(), from);
  while (offset != kNotFound && !occurs_at(text, part, offset)) {
    offset = text.find(part.front(), offset + 1);
  }
  Sandbox::spend_on_bytes(std::min(offset, text.size()) - from);
  return offset;
}

size_t find_last(std::string_view text, std::string_view part) {
  if (part.empty()) return text.size();
  size_t offset = text.rfind(part.front());
  while (offset != kNotFound && !occurs_at(text, part, offset)) {
    offset = text.substr(0, offset).rfind(part.front());
  }
  Sandbox::spend((text.size() - (offset == kNotFound ? 0 : offset)) / 16);
  return offset;
}

size_t skip_space(std::string_view text, size_t offset) {
  return skip_forward(text, offset, is_space);
}

size_t trailing_space(std::string_view text) {
  return skip_backward(text, text.size(), is_space);
}

Text strip(const Text& text, Side side, const Text* characters) {
  const auto strips = [&](char32_t code) {
    return characters != nullptr ? find_first(characters->view(), encode(code)) != kNotFound
                                 : is_space(code);
  };
  const size_t end =
      side == Side::left ? text.size() : skip_backward(text.view(), text.size(), strips);
  const size_t begin =
      side == Side::right ? 0 : skip_forward(text.view().substr(0, end), 0, strips);
  return text.slice(begin, end);
}

Texts split(const Text& text, const Text* separator, size_t max_cuts, Side side) {
  if (separator != nullptr && separator->empty()) throw error("the separator is empty");
  return side == Side::right ? split_from_right(text, separator, max_cuts)
                             : split_from_left(text, separator, max_cuts);
}

Texts split_lines(const Text& text, bool keep_ends) {
  const std::string_view bytes = text.view();
  Texts lines;
  for (size_t begin = 0; begin < bytes.size();) {
    const size_t end =
        skip_forward(bytes, begin, [](char32_t code) { return !is_line_break(code); });
    size_t next = end;
    if (end < bytes.size()) {
      next = bytes.substr(end).starts_with("\r\n") ? end + 2 : character_at(bytes, end).end;
    }
    lines.push_back(text.slice(begin, keep_ends ? next : end));
    begin = next;
  }
  return lines;
}

Text replace(const Text& text, std::string_view old_part, const Text& new_part, size_t max_count) {
  Text result;
  size_t copied = 0;
  size_t from = 0;
  for (size_t count = 0; count < max_count; ++count) {
    const size_t found = find_first(text.view(), old_part, from);
    if (found == kNotFound) break;
    result.append(text, copied, found).append(new_part);
    copied = found + old_part.size();
    if (found == text.size()) break;
    // The empty string is found once between any two characters.
    from = old_part.empty() ? character_at(text.view(), found).end : copied;
  }
  result.append(text, copied, text.size());
  return result;
}

Text repeat(const Text& text, size_t count) {
  Text result;
  if (text.empty()) return result;
  Sandbox::check_string_size(count > kUnlimited / text.size() ? kUnlimited : count * text.size());
  for (size_t done = 0; done < count; ++done) result.append(text);
  return result;
}

Text pad(const Text& text, size_t width, Side side, const Text& fill) {
  const size_t missing = width - std::min(width, text.length());
  size_t left = side == Side::left ? missing : 0;
  // Python puts an odd character on the left if the width is odd too.
  if (side == Side::both) left = (missing / 2) + (missing & width & 1U);
  Text result = repeat(fill, left);
  result.append(text).append(repeat(fill, missing - left));
  return result;
}

Text escape_html(const Text& text) {
  Text result;
  result.append_rewritten(text, [](const Character& character) -> std::optional<std::string> {
    switch (character.code) {
      case '&':
        return "&amp;";
      case '<':
        return "&lt;";
      case '>':
        return "&gt;";
      case '\'':
        return "&#39;";
      case '"':
        return "&#34;";
      default:
        return std::nullopt;
    }
  });
  return result;
}

}  // namespace kbit::jinja
