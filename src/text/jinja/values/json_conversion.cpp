#include "text/jinja/values/json_conversion.h"

#include <algorithm>
#include <cmath>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_numbers.h"
#include "base/utf8.h"
#include "text/jinja/values/comparison.h"
#include "text/jinja/values/printing.h"

namespace kbit::jinja {
namespace {

Value string_from_json(const std::string& bytes, Mark mark) {
  utf8::require_valid(bytes, "a string given to the template");
  return Text(bytes, mark);
}

Value spelled_number(const Json& json) {
  // An Integer holds any number with this many digits.
  constexpr size_t kMaxDigits = 38;
  const std::string text = dump_json(json);
  const std::string_view digits = std::string_view(text).substr(text.starts_with('-') ? 1 : 0);
  if (digits.size() > kMaxDigits || digits.find_first_of(".eE") != std::string_view::npos)
    return Value::spelled(static_cast<double>(number_of(json).value_or(0)), text);
  Integer size = 0;
  for (const char digit : digits) size = 10 * size + (digit - '0');
  return text.starts_with('-') ? -size : size;
}

std::optional<std::string> json_escape(char32_t code, bool ascii_only) {
  constexpr std::u32string_view kSpecial = U"\"\\\n\r\t\b\f";
  constexpr std::string_view kLetters = "\"\\nrtbf";
  if (const size_t at = kSpecial.find(code); at != std::u32string_view::npos) {
    return std::string{'\\', kLetters[at]};
  }
  if (code >= ' ' && (code <= '~' || !ascii_only)) return std::nullopt;
  const auto number = static_cast<std::uint32_t>(code);
  if (number <= 0xFFFF) return fmt::format("\\u{:04x}", number);
  return fmt::format("\\u{:04x}\\u{:04x}", 0xD800 + ((number - 0x10000) >> 10U),
                     0xDC00 + (number & 0x3FFU));
}

class JsonWriter {
 public:
  JsonWriter(Text& out, const JsonStyle& style) : out_(out), style_(style) {}

  void write(const Value& value) {
    const Sandbox::Level level;
    if (value.is_string()) {
      write_string(value.as_text());
    } else if (value.is(SequenceKind::list) || value.is(SequenceKind::tuple)) {
      write_all("[", value.as_sequence().items, "]", [&](const Value& item) { write(item); });
    } else if (value.is_dict()) {
      write_dict(value.as_dict());
    } else {
      write_scalar(value);
    }
  }

 private:
  void write_scalar(const Value& value) {
    if (value.is_none()) {
      out_.append("null");
    } else if (value.is_bool()) {
      out_.append(value.truthy() ? "true" : "false");
    } else if (!value.is_number()) {
      value.reject("a value that JSON can hold");
    } else if (std::isnan(value.as_float())) {
      out_.append("NaN");
    } else if (std::isinf(value.as_float())) {
      out_.append(value.as_float() < 0 ? "-Infinity" : "Infinity");
    } else {
      append_repr(out_, value);
    }
  }

  void write_string(const Text& text) {
    out_.append("\"");
    out_.append_rewritten(text, [&](const Character& character) {
      return json_escape(character.code, style_.ascii_only);
    });
    out_.append("\"");
  }

  void write_dict(const Dict& dict) {
    MeteredVector<Dict::Entry> entries(dict.entries().begin(), dict.entries().end());
    if (style_.sort_keys) {
      std::ranges::stable_sort(entries, [](const Dict::Entry& left, const Dict::Entry& right) {
        return std::is_lt(compare(left.key, right.key));
      });
    }
    write_all("{", entries, "}", [&](const Dict::Entry& entry) {
      if (entry.key.is_string()) {
        write_string(entry.key.as_text());
      } else {
        out_.append("\"");
        write_scalar(entry.key);
        out_.append("\"");
      }
      out_.append(style_.key_separator);
      write(entry.value);
    });
  }

  template <class Range, class WriteOne>
  void write_all(std::string_view open, const Range& range, std::string_view close,
                 const WriteOne& write_one) {
    out_.append(open);
    ++depth_;
    for (const auto& element : range) {
      if (&element != range.data()) out_.append(style_.item_separator);
      start_line();
      write_one(element);
    }
    --depth_;
    if (!range.empty()) start_line();
    out_.append(close);
  }

  void start_line() {
    if (!style_.indent) return;
    out_.append("\n");
    for (size_t level = 0; level < depth_; ++level) out_.append(*style_.indent);
  }

  Text& out_;
  const JsonStyle& style_;
  size_t depth_ = 0;
};

}  // namespace

Value value_from_json(const Json& json, Mark mark) {
  const Sandbox::Level level;
  if (json.is_null()) return {};
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_unsigned()) return json.get<std::uint64_t>();
  if (json.is_number_integer()) return json.get<std::int64_t>();
  if (json.is_number_float()) return json.get<double>();
  if (json.is_binary()) return spelled_number(json);
  if (json.is_string()) return string_from_json(json.get_ref<const std::string&>(), mark);
  if (json.is_array()) {
    Items items;
    items.reserve(json.size());
    for (const Json& item : json) items.push_back(value_from_json(item, mark));
    return Value::list(std::move(items));
  }
  if (!json.is_object()) throw error("a template cannot use a JSON {}", json.type_name());
  Dict dict;
  for (const auto& [key, value] : json.get_ref<const Json::object_t&>()) {
    dict.set(string_from_json(key, mark), value_from_json(value, mark));
  }
  return dict;
}

Text to_json_text(const Value& value, const JsonStyle& style) {
  Text text;
  JsonWriter(text, style).write(value);
  return text;
}

}  // namespace kbit::jinja
