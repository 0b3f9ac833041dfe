#include "text/jinja/values/printing.h"

#include "base/error.h"
#include "text/jinja/values/numbers.h"
#include "text/jinja/values/object.h"
#include "text/jinja/values/text_operations.h"
#include "text/jinja/values/unicode.h"

namespace kbit::jinja {
namespace {

std::optional<std::string> python_escape(char32_t code, char32_t quote) {
  if (code == quote || code == '\\') return std::string{'\\', static_cast<char>(code)};
  if (code == '\n') return "\\n";
  if (code == '\r') return "\\r";
  if (code == '\t') return "\\t";
  if (is_printable(code)) return std::nullopt;
  const auto number = static_cast<std::uint32_t>(code);
  if (number <= 0xFF) return fmt::format("\\x{:02x}", number);
  return number <= 0xFFFF ? fmt::format("\\u{:04x}", number) : fmt::format("\\U{:08x}", number);
}

void append_quoted(Text& out, const Text& text) {
  const bool doubled = text.view().find('\'') != kNotFound && text.view().find('"') == kNotFound;
  const char32_t quote = doubled ? '"' : '\'';
  out.append(encode(quote));
  out.append_rewritten(
      text, [&](const Character& character) { return python_escape(character.code, quote); });
  out.append(encode(quote));
}

void append_sequence(Text& out, const Value& value) {
  const Sequence& sequence = value.as_sequence();
  if (sequence.kind == SequenceKind::range) {
    throw error("printing a range is not supported").cure("pass it through the filter 'list'");
  }
  const bool tuple = sequence.kind == SequenceKind::tuple;
  if (!sequence.indexable()) out.append(value.type_name()).append("(");
  out.append(tuple ? "(" : "[");
  std::string_view separator;
  for (const Value& item : sequence.items) {
    append_repr(out.append(std::exchange(separator, ", ")), item);
  }
  if (tuple && sequence.items.size() == 1) out.append(",");
  out.append(tuple ? ")" : "]");
  if (!sequence.indexable()) out.append(")");
}

void append_dict(Text& out, const Dict& dict) {
  out.append("{");
  std::string_view separator;
  for (const auto& [key, value] : dict.entries()) {
    append_repr(out.append(std::exchange(separator, ", ")), key);
    append_repr(out.append(": "), value);
  }
  out.append("}");
}

}  // namespace

void append_str(Text& out, const Value& value) {
  if (value.is_string()) {
    out.append(value.as_text());
  } else if (!value.is_undefined()) {
    append_repr(out, value);
  }
}

void append_repr(Text& out, const Value& value) {
  const Sandbox::Level level;
  if (value.is_markup()) {
    append_quoted(out.append("Markup("), value.as_text());
    out.append(")");
  } else if (value.is_string()) {
    append_quoted(out, value.as_text());
  } else if (value.is_bool()) {
    out.append(value.truthy() ? "True" : "False");
  } else if (value.is_integer()) {
    out.append(fmt::format("{}", value.as_integer()));
  } else if (const Text* const spelling = value.spelling()) {
    out.append(*spelling);
  } else if (value.is_float()) {
    out.append(float_repr(value.as_float()));
  } else if (value.is_sequence()) {
    append_sequence(out, value);
  } else if (value.is_dict()) {
    append_dict(out, value.as_dict());
  } else if (const Object* const object = value.object()) {
    object->print(out);
  } else {
    out.append(value.is_none() ? "None" : "Undefined");
  }
}

Value to_str(const Value& value) {
  if (value.is_string()) return value;
  Text text;
  append_str(text, value);
  return text;
}

Text to_repr(const Value& value) {
  Text text;
  append_repr(text, value);
  return text;
}

std::string describe(const Value& value) {
  constexpr size_t kLongest = 60;
  if (!value.is_string()) {
    return std::string(value.is_number() ? to_repr(value).view() : value.type_name());
  }
  const Text& text = value.as_text();
  Text quoted;
  append_quoted(quoted, text.slice(0, text.offset_of(kLongest)));
  if (text.length() > kLongest) quoted.append("...");
  return std::string(quoted.view());
}

}  // namespace kbit::jinja
