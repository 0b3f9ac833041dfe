// Filters that work on a value as text.
#include <algorithm>
#include <array>

#include "base/error.h"
#include "text/jinja/builtins/builtins.h"
#include "text/jinja/values/formatting.h"
#include "text/jinja/values/iteration.h"
#include "text/jinja/values/operators.h"
#include "text/jinja/values/printing.h"
#include "text/jinja/values/text_operations.h"
#include "text/jinja/values/unicode.h"

namespace kbit::jinja {
namespace {

template <Text (*change)(const Text&)>
Value case_filter(const Value& self, const Arguments& /*args*/) {
  return self.derive(change(to_str(self).as_text()));
}

Value center_filter(const Value& self, const Arguments& args) {
  const size_t width = std::max<std::int64_t>(args[0].as_index(), 0);
  return self.derive(pad(to_str(self).as_text(), width, Side::both, Text(" ")));
}

Value escape_filter(const Value& self, const Arguments& /*args*/) {
  return escape(self);
}

Value forceescape_filter(const Value& self, const Arguments& /*args*/) {
  return escape(to_str(self).with_markup(false));
}

Value format_filter(const Value& self, const Arguments& args) {
  if (args.keywords.empty())
    return format_with_percent(to_str(self), Value::tuple(args.positional));
  if (!args.positional.empty())
    throw error("format takes arguments with names or without, not both");
  return format_with_percent(to_str(self), args.keywords);
}

Value indent_filter(const Value& self, const Arguments& args) {
  const Value indent =
      args[0].is_string() ? args[0] : apply_operator(Operator::multiply, Text(" "), args[0]);
  const Texts lines = split_lines(Text(self.as_text()).append("\n"), false);
  Text out;
  for (size_t i = 0; i < lines.size(); ++i) {
    if (i > 0) out.append("\n");
    if (i == 0 ? args[1].truthy() : args[2].truthy() || !lines[i].empty()) {
      out.append(indent.as_text());
    }
    out.append(lines[i]);
  }
  return self.derive(std::move(out));
}

Value replace_filter(const Value& self, const Arguments& args) {
  const std::int64_t count = args[2].is_none() ? -1 : args[2].as_index();
  return replace(to_str(self).as_text(), to_str(args[0]).as_view(), to_str(args[1]).as_text(),
                 count < 0 ? kUnlimited : count);
}

Value safe_filter(const Value& self, const Arguments& /*args*/) {
  return to_str(self).with_markup(true);
}

Value string_filter(const Value& self, const Arguments& /*args*/) {
  return to_str(self);
}

/// Unlike the method, this starts a word only after a space, a hyphen or an opening bracket.
Value title_filter(const Value& self, const Arguments& /*args*/) {
  const Text text = to_str(self).as_text();
  Text out;
  size_t word = 0;
  for (size_t offset = 0; offset < text.size();) {
    const Character character = character_at(text.view(), offset);
    offset = character.end;
    if (offset == text.size() || is_space(character.code) ||
        std::u32string_view(U"-({[<").find(character.code) != kNotFound) {
      const size_t second = character_at(text.view(), word).end;
      out.append(to_upper(text.slice(word, second))).append(to_lower(text.slice(second, offset)));
      word = offset;
    }
  }
  return out;
}

Value trim_filter(const Value& self, const Arguments& args) {
  return self.derive(strip(to_str(self).as_text(), Side::both, args[0].as_optional_text()));
}

Value truncate_filter(const Value& self, const Arguments& args) {
  const std::int64_t length = args[0].as_index();
  const std::int64_t kept = length - static_cast<std::int64_t>(args[2].as_text().length());
  const std::int64_t leeway = args[3].as_index();
  if (kept < 0 || leeway < 0) {
    throw error("truncate needs room for its ending, and a leeway that is not negative");
  }
  if (std::cmp_less_equal(length_of(self), length + leeway)) return self;
  const Text& text = self.as_text();
  size_t end = text.offset_of(kept);
  if (!args[1].truthy()) end = std::min(end, find_last(text.view().substr(0, end), " "));
  return apply_operator(Operator::add, self.derive(text.slice(0, end)), args[2]);
}

void append_percent_encoded(Text& out, const Value& value, bool in_query) {
  const auto encoded = [&](const Character& character) -> std::optional<std::string> {
    const char32_t code = character.code;
    if (code == ' ' && in_query) return "+";
    if ((code < 0x80 && is_alphanumeric(code)) || (code == '/' && !in_query) ||
        std::u32string_view(U"_.-~").find(code) != kNotFound) {
      return std::nullopt;
    }
    std::string escapes;
    for (const unsigned char byte : encode(code)) escapes += fmt::format("%{:02X}", byte);
    return escapes;
  };
  out.append_rewritten(to_str(value).as_text(), encoded);
}

Value urlencode_filter(const Value& self, const Arguments& /*args*/) {
  Text out;
  if (self.is_string() || !is_iterable(self)) {
    append_percent_encoded(out, self, false);
    return out;
  }
  for (const Value& entry :
       items_of(self.is_dict() ? view_of(self.as_dict(), SequenceKind::dict_items) : self)) {
    const auto [key, value] = pair_of(entry);
    append_percent_encoded(out.append(out.empty() ? "" : "&"), key, true);
    append_percent_encoded(out.append("="), value, true);
  }
  return out;
}

Value wordcount_filter(const Value& self, const Arguments& /*args*/) {
  const Value text = to_str(self);
  size_t words = 0;
  bool in_word = false;
  for (size_t offset = 0; offset < text.as_text().size();) {
    const Character character = character_at(text.as_view(), offset);
    offset = character.end;
    const bool was_in_word =
        std::exchange(in_word, character.code == '_' || is_alphanumeric(character.code));
    if (in_word && !was_in_word) ++words;
  }
  return words;
}

constexpr auto kTextFilters = std::to_array<Builtin>({
    {"capitalize", "", case_filter<capitalize>},
    {"center", "width=80", center_filter},
    {"e", "", escape_filter},
    {"escape", "", escape_filter},
    {"forceescape", "", forceescape_filter},
    {"format", "*", format_filter},
    {"indent", "width=4, first=false, blank=false", indent_filter},
    {"lower", "", case_filter<to_lower>},
    {"replace", "old, new, count=none", replace_filter},
    {"safe", "", safe_filter},
    {"string", "", string_filter},
    {"title", "", title_filter},
    {"trim", "chars=none", trim_filter},
    {"truncate", "length=255, killwords=false, end='...', leeway=5", truncate_filter},
    {"upper", "", case_filter<to_upper>},
    {"urlencode", "", urlencode_filter},
    {"wordcount", "", wordcount_filter},
});

}  // namespace

std::span<const Builtin> text_filters() {
  return kTextFilters;
}

}  // namespace kbit::jinja
