#include "text/jinja/values/formatting.h"

#include <algorithm>

#include "base/error.h"
#include "text/jinja/values/access.h"
#include "text/jinja/values/format_spec.h"
#include "text/jinja/values/numbers.h"
#include "text/jinja/values/operators.h"
#include "text/jinja/values/printing.h"
#include "text/jinja/values/text_operations.h"

namespace kbit::jinja {
namespace {

Value required_entry(const Dict& dict, const Value& key) {
  const Value* const value = dict.find(key);
  if (value == nullptr) throw error("the format names {}, which is not given", describe(key));
  return *value;
}

class PercentFormatter {
 public:
  PercentFormatter(const Value& pattern, const Value& values)
      : pattern_(pattern.as_text()),
        escapes_(pattern.is_markup()),
        values_(values),
        items_(values.is(SequenceKind::tuple) ? values.as_sequence().items : Items{values}) {}

  Text run() {
    Text out;
    for (size_t at = 0; (at = find_first(pattern_.view(), "%", offset_)) != kNotFound;) {
      out.append(pattern_, offset_, at);
      offset_ = at + 1;
      out.append(take('%') ? pattern_.slice(at, at + 1) : read_field());
    }
    out.append(pattern_, offset_, pattern_.size());
    // Python lets anything with keys or indices go unused, in case it is a mapping.
    const bool may_go_unused =
        values_.is_dict() || values_.is(SequenceKind::list) || values_.is_undefined();
    if (used_ < items_.size() && !may_go_unused) {
      throw error("the format uses {} of its {} values", used_, items_.size());
    }
    return out;
  }

 private:
  bool take(char letter) {
    Sandbox::spend();
    if (!pattern_.view().substr(offset_).starts_with(letter)) return false;
    ++offset_;
    return true;
  }

  Value next_value() {
    if (used_ == items_.size()) throw error("the format needs more than {} values", used_);
    return items_[used_++];
  }

  std::int64_t read_size() {
    return (take('*') ? next_value() : Value(read_count(pattern_.view(), offset_))).as_index();
  }

  std::optional<Value> read_named_value() {
    if (!take('(')) return std::nullopt;
    const size_t end = find_first(pattern_.view(), ")", offset_);
    if (end == kNotFound) throw error("a name in the format is not closed");
    const size_t begin = std::exchange(offset_, end + 1);
    return required_entry(values_.as_dict(), pattern_.slice(begin, end));
  }

  FormatSpec read_spec() {
    FormatSpec spec;
    while (true) {
      if (take('-')) {
        spec.align = '<';
      } else if (take('+')) {
        spec.sign = '+';
      } else if (take(' ')) {
        if (spec.sign == 0) spec.sign = ' ';
      } else if (take('#')) {
        spec.alternate = true;
      } else if (take('0')) {
        spec.zero_padded = true;
      } else {
        break;
      }
    }
    const std::int64_t width = read_size();
    spec.width = std::abs(width);
    if (width < 0) spec.align = '<';
    if (spec.align == '<') spec.zero_padded = false;
    if (take('.')) spec.precision = std::max<std::int64_t>(read_size(), 0);
    if (offset_ == pattern_.size()) throw error("the format ends inside a field");
    const Character type = character_at(pattern_.view(), offset_);
    if (std::u32string_view(U"srcdiuoxXeEfFgG").find(type.code) == kNotFound) {
      throw error("the format '%{}' is not supported", encode(type.code));
    }
    spec.type = pattern_.view()[offset_++];
    return spec;
  }

  Text read_field() {
    const std::optional<Value> named = read_named_value();
    FormatSpec spec = read_spec();
    Value value = named ? *named : next_value();
    if (spec.type == 's' || spec.type == 'r' || (spec.type == 'c' && value.is_string())) {
      value = spec.type == 'r' ? Value(to_repr(value)) : to_str(value);
      return format_value(escapes_ ? escape(value) : value, {.align = spec.align == '<' ? '<' : '>',
                                                             .width = spec.width,
                                                             .precision = spec.precision});
    }
    if (!value.is_number()) value.reject("a number to format");
    if (std::string_view("diu").find(spec.type) != kNotFound) {
      spec.type = 'd';
      if (value.is_float()) value = truncate_to_integer(value.as_float());
    }
    if (std::string_view("cdoxX").find(spec.type) != kNotFound) {
      spec.min_digits = std::exchange(spec.precision, std::nullopt).value_or(0);
    }
    return format_value(value, spec);
  }

  const Text& pattern_;
  bool escapes_;
  const Value& values_;
  Items items_;
  size_t used_ = 0;
  size_t offset_ = 0;
};

class BraceFormatter {
 public:
  explicit BraceFormatter(const Arguments& arguments) : arguments_(arguments) {}

  Text run(const Text& pattern) {
    const Sandbox::Level level;
    const std::string_view bytes = pattern.view();
    Sandbox::spend(bytes.size() / 4);
    Text out;
    size_t offset = 0;
    for (size_t at = 0; (at = bytes.find_first_of("{}", offset)) != kNotFound;) {
      out.append(pattern, offset, at);
      if (bytes.substr(at + 1).starts_with(bytes[at])) {
        out.append(pattern, at, at + 1);
        offset = at + 2;
      } else {
        const size_t close = closing_brace(bytes, at);
        out.append(format_field(pattern.slice(at + 1, close)));
        offset = close + 1;
      }
    }
    out.append(pattern, offset, bytes.size());
    return out;
  }

 private:
  static size_t closing_brace(std::string_view bytes, size_t open) {
    int depth = 0;
    for (size_t at = open; at < bytes.size() && depth >= 0; ++at) {
      if (bytes[at] == '{') ++depth;
      if (bytes[at] == '}' && --depth == 0) return at;
    }
    throw error("a '{}' in the format has no partner", bytes[open]).cure("double it to print it");
  }

  static Value key_of(const Text& name) {
    size_t end = 0;
    const size_t index = read_count(name.view(), end);
    return end > 0 && end == name.size() ? Value(index) : Value(name);
  }

  Value argument(const Text& name) {
    const Value key = name.empty() ? Value(next_index_++) : key_of(name);
    if (key.is_string()) return required_entry(arguments_.keywords, key);
    numbered_ = numbered_ || !name.empty();
    if (numbered_ && next_index_ > 0) throw error("the format numbers only some of its fields");
    if (key.as_integer() >= arguments_.positional.size()) {
      throw error("the format needs more than {} values", arguments_.positional.size());
    }
    return arguments_[key.as_index()];
  }

  /// Follows a path such as `0.name[key]`.
  Value look_up(const Text& path) {
    const std::string_view bytes = path.view();
    const auto end_of_name = [&](size_t from) {
      return std::min(bytes.find_first_of(".[", from), bytes.size());
    };
    size_t offset = end_of_name(0);
    Value value = argument(path.slice(0, offset));
    while (offset < bytes.size()) {
      const size_t begin = offset + 1;
      if (bytes[offset] == '.') {
        offset = end_of_name(begin);
        value = get_attribute(value, path.slice(begin, offset));
        continue;
      }
      const size_t close = bytes.find(']', begin);
      if (bytes[offset] != '[' || close == kNotFound) {
        throw error("{} is not a valid field of a format", describe(path));
      }
      value = get_item(value, key_of(path.slice(begin, close)));
      offset = close + 1;
    }
    return value;
  }

  /// `path!conversion:spec`
  Text format_field(const Text& field) {
    const size_t colon = std::min(field.view().find(':'), field.size());
    const size_t bang = std::min(field.view().find('!'), colon);
    Value value = look_up(field.slice(0, bang));
    const std::string_view conversion = field.view().substr(bang, colon - bang);
    if (conversion == "!r") {
      value = to_repr(value);
    } else if (conversion == "!s") {
      value = to_str(value);
    } else if (!conversion.empty()) {
      throw error("the conversion '{}' is not supported", conversion);
    }
    const Text spec = run(field.slice(std::min(colon + 1, field.size()), field.size()));
    return spec.empty() ? to_str(value).as_text() : format_value(value, parse_format_spec(spec));
  }

  const Arguments& arguments_;
  size_t next_index_ = 0;
  bool numbered_ = false;
};

}  // namespace

Value format_with_percent(const Value& pattern, const Value& values) {
  return pattern.derive(PercentFormatter(pattern, values).run());
}

Text format_with_braces(const Text& pattern, const Arguments& arguments) {
  return BraceFormatter(arguments).run(pattern);
}

}  // namespace kbit::jinja
