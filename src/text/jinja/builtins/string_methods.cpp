// The methods of Python's str.
#include <algorithm>
#include <array>

#include "base/error.h"
#include "text/jinja/builtins/builtins.h"
#include "text/jinja/values/formatting.h"
#include "text/jinja/values/iteration.h"
#include "text/jinja/values/printing.h"
#include "text/jinja/values/text_operations.h"
#include "text/jinja/values/unicode.h"

namespace kbit::jinja {
namespace {

size_t count_or_unlimited(const Value& count) {
  return count.as_index() < 0 ? kUnlimited : count.as_index();
}

size_t width_of(const Value& width) {
  return std::max<std::int64_t>(width.as_index(), 0);
}

Value list_of(Texts parts) {
  return Value::list(
      Items(std::make_move_iterator(parts.begin()), std::make_move_iterator(parts.end())));
}

/// The part of a string that a search is confined to, and the index of its first character.
struct Window {
  std::string_view bytes;
  size_t start;
};

/// Returns nothing if the window starts after its end, where even the empty string is not found.
std::optional<Window> window_of(const Text& text, const Value& start, const Value& end) {
  const auto length = static_cast<std::int64_t>(text.length());
  const auto position = [&](const Value& bound, std::int64_t fallback) {
    const std::int64_t index = bound.is_none() ? fallback : bound.as_index();
    return std::max<std::int64_t>(index < 0 ? index + length : index, 0);
  };
  const size_t first = position(start, 0);
  const size_t last = std::min(position(end, length), length);
  if (first > last) return std::nullopt;
  const size_t begin = text.offset_of(first);
  return Window{.bytes = text.view().substr(begin, text.offset_of(last) - begin), .start = first};
}

bool has_affix(std::string_view text, std::string_view affix, Side side) {
  Sandbox::spend_on_bytes(affix.size());
  return side == Side::left ? text.starts_with(affix) : text.ends_with(affix);
}

size_t find_from(Side side, std::string_view text, std::string_view part) {
  return side == Side::left ? find_first(text, part) : find_last(text, part);
}

template <Side side>
Value affix_method(const Value& self, const Arguments& args) {
  const std::optional<Window> window = window_of(self.as_text(), args[1], args[2]);
  const auto matches = [&](const Value& affix) {
    const std::string_view bytes = affix.as_view();
    return window && has_affix(window->bytes, bytes, side);
  };
  if (!args[0].is(SequenceKind::tuple)) return matches(args[0]);
  return std::ranges::any_of(args[0].as_sequence().items, matches);
}

template <Text (*change)(const Text&)>
Value case_method(const Value& self, const Arguments& /*args*/) {
  return change(self.as_text());
}

/// Whether there are characters, and all are of the class.
template <bool (*belongs)(char32_t)>
Value class_method(const Value& self, const Arguments& /*args*/) {
  const std::string_view bytes = self.as_view();
  for (size_t offset = 0; offset < bytes.size();) {
    const Character character = character_at(bytes, offset);
    if (!belongs(character.code)) return false;
    offset = character.end;
  }
  return !bytes.empty();
}

Value count_method(const Value& self, const Arguments& args) {
  const std::string_view part = args[0].as_view();
  const std::optional<Window> window = window_of(self.as_text(), args[1], args[2]);
  if (!window) return 0;
  if (part.empty()) return count_characters(window->bytes) + 1;
  size_t count = 0;
  for (size_t at = 0; (at = find_first(window->bytes, part, at)) != kNotFound; at += part.size()) {
    ++count;
  }
  return count;
}

template <Side side>
Value find_part_method(const Value& self, const Arguments& args) {
  const std::string_view part = args[0].as_view();
  const std::optional<Window> window = window_of(self.as_text(), args[1], args[2]);
  const size_t at = window ? find_from(side, window->bytes, part) : kNotFound;
  if (at == kNotFound) return -1;
  return window->start + count_characters(window->bytes.substr(0, at));
}

Value format_method(const Value& self, const Arguments& args) {
  return format_with_braces(self.as_text(), args);
}

Value format_map_method(const Value& self, const Arguments& args) {
  return format_with_braces(self.as_text(), {.keywords = args[0].as_dict()});
}

template <Side side>
Value index_method(const Value& self, const Arguments& args) {
  Value index = find_part_method<side>(self, args);
  if (index.as_integer() < 0) throw error("{} is not in the string", describe(args[0]));
  return index;
}

Value isascii_method(const Value& self, const Arguments& /*args*/) {
  return self.as_text().length() == self.as_text().size();
}

template <bool (*is_in_case)(std::string_view)>
Value is_in_case_method(const Value& self, const Arguments& /*args*/) {
  return is_in_case(self.as_view());
}

Value join_method(const Value& self, const Arguments& args) {
  Text out;
  bool first = true;
  for (const Value& item : items_of(args[0])) {
    if (!std::exchange(first, false)) out.append(self.as_text());
    out.append(item.as_text());
  }
  return out;
}

template <Side side>
Value pad_method(const Value& self, const Arguments& args) {
  const Text& fill = args[1].as_text();
  if (fill.length() != 1) throw error("the fill {} is not one character", describe(args[1]));
  return pad(self.as_text(), width_of(args[0]), side, fill);
}

template <Side side>
Value partition_method(const Value& self, const Arguments& args) {
  const Text& text = self.as_text();
  const std::string_view separator = args[0].as_view();
  if (separator.empty()) throw error("the separator is empty");
  size_t begin = find_from(side, text.view(), separator);
  size_t end = begin + separator.size();
  if (begin == kNotFound) begin = end = side == Side::left ? text.size() : 0;
  return Value::tuple({text.slice(0, begin), text.slice(begin, end), text.slice(end, text.size())});
}

template <Side side>
Value remove_affix_method(const Value& self, const Arguments& args) {
  const Text& text = self.as_text();
  const std::string_view affix = args[0].as_view();
  if (!has_affix(text.view(), affix, side)) return self;
  return side == Side::left ? text.slice(affix.size(), text.size())
                            : text.slice(0, text.size() - affix.size());
}

Value replace_method(const Value& self, const Arguments& args) {
  return replace(self.as_text(), args[0].as_view(), args[1].as_text(), count_or_unlimited(args[2]));
}

template <Side side>
Value split_method(const Value& self, const Arguments& args) {
  return list_of(
      split(self.as_text(), args[0].as_optional_text(), count_or_unlimited(args[1]), side));
}

Value splitlines_method(const Value& self, const Arguments& args) {
  return list_of(split_lines(self.as_text(), args[0].truthy()));
}

template <Side side>
Value strip_method(const Value& self, const Arguments& args) {
  return strip(self.as_text(), side, args[0].as_optional_text());
}

Value zfill_method(const Value& self, const Arguments& args) {
  const Text& text = self.as_text();
  const size_t sign = text.view().starts_with('-') || text.view().starts_with('+') ? 1 : 0;
  const size_t width = std::max(width_of(args[0]), sign) - sign;
  return text.slice(0, sign).append(
      pad(text.slice(sign, text.size()), width, Side::left, Text("0")));
}

constexpr auto kStringMethods = std::to_array<Builtin>({
    {"capitalize", "", case_method<capitalize>},
    {"casefold", "", case_method<fold_case>},
    {"center", "width, fillchar=' '", pad_method<Side::both>},
    {"count", "sub, start=none, end=none", count_method},
    {"endswith", "suffix, start=none, end=none", affix_method<Side::right>},
    {"find", "sub, start=none, end=none", find_part_method<Side::left>},
    {"format", "*", format_method},
    {"format_map", "mapping", format_map_method},
    {"index", "sub, start=none, end=none", index_method<Side::left>},
    {"isalnum", "", class_method<is_alphanumeric>},
    {"isalpha", "", class_method<is_letter>},
    {"isascii", "", isascii_method},
    {"isdecimal", "", class_method<is_decimal>},
    {"isdigit", "", class_method<is_digit>},
    {"islower", "", is_in_case_method<is_lower_case>},
    {"isnumeric", "", class_method<is_numeric>},
    {"isspace", "", class_method<is_space>},
    {"isupper", "", is_in_case_method<is_upper_case>},
    {"join", "iterable", join_method},
    {"ljust", "width, fillchar=' '", pad_method<Side::right>},
    {"lower", "", case_method<to_lower>},
    {"lstrip", "chars=none", strip_method<Side::left>},
    {"partition", "sep", partition_method<Side::left>},
    {"removeprefix", "prefix", remove_affix_method<Side::left>},
    {"removesuffix", "suffix", remove_affix_method<Side::right>},
    {"replace", "old, new, count=-1", replace_method},
    {"rfind", "sub, start=none, end=none", find_part_method<Side::right>},
    {"rindex", "sub, start=none, end=none", index_method<Side::right>},
    {"rjust", "width, fillchar=' '", pad_method<Side::left>},
    {"rpartition", "sep", partition_method<Side::right>},
    {"rsplit", "sep=none, maxsplit=-1", split_method<Side::right>},
    {"rstrip", "chars=none", strip_method<Side::right>},
    {"split", "sep=none, maxsplit=-1", split_method<Side::left>},
    {"splitlines", "keepends=false", splitlines_method},
    {"startswith", "prefix, start=none, end=none", affix_method<Side::left>},
    {"strip", "chars=none", strip_method<Side::both>},
    {"swapcase", "", case_method<swap_case>},
    {"title", "", case_method<to_title>},
    {"upper", "", case_method<to_upper>},
    {"zfill", "width", zfill_method},
});

}  // namespace

std::span<const Builtin> string_methods() {
  return kStringMethods;
}

}  // namespace kbit::jinja
