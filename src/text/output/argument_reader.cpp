#include "text/output/argument_reader.h"

#include <utility>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "text/output/call_pattern.h"

namespace kbit::text {
namespace {

/// Returns `text` as the inside of a JSON string. It may end within a character.
std::string json_escaped(std::string_view text) {
  constexpr std::string_view kShortEscapes = "\"\\\n\r\t";
  std::string escaped;
  for (const char byte : text) {
    if (const size_t at = kShortEscapes.find(byte); at != std::string_view::npos) {
      escaped += {'\\', "\"\\nrt"[at]};
    } else if (static_cast<unsigned char>(byte) < ' ') {
      escaped += fmt::format("\\u{:04x}", static_cast<int>(byte));
    } else {
      escaped += byte;
    }
  }
  return escaped;
}

std::string_view with_json_constants(std::string_view word) {
  if (word == "True") return "true";
  if (word == "False") return "false";
  return word == "None" ? "null" : word;
}

/// Returns the types other than a string whose text may start with `byte`.
unsigned types_starting_with(char byte) {
  if (byte == 'n' || byte == 'N') return json_types::kNull;
  if (std::string_view("tTfF").find(byte) != std::string_view::npos) return json_types::kBoolean;
  if (byte == '[') return json_types::kArray;
  if (byte == '{') return json_types::kObject;
  const bool is_number = byte == '-' || (byte >= '0' && byte <= '9');
  return is_number ? json_types::kInteger | json_types::kFraction : 0;
}

/// Whether `text` is the JSON of a value that has one of `types` and is not a string.
bool is_json_of(std::string_view text, unsigned types) {
  if (text.empty() || !Json::accept(text)) return false;
  const unsigned own = types_starting_with(text[0]);
  const bool is_fraction =
      (own & json_types::kFraction) != 0 && text.find_first_of(".eE") != std::string_view::npos;
  return (types & (is_fraction ? json_types::kFraction : own)) != 0;
}

}  // namespace

ArgumentReader::ArgumentReader(ArgumentSyntax syntax, const ParameterTypes* types)
    : syntax_(std::move(syntax)),
      types_(types),
      stage_(syntax_.kind == ArgumentSyntax::Kind::json ? Stage::json : Stage::between_parameters),
      json_(stage_ == Stage::json ? "" : "{") {}

std::string ArgumentReader::read(std::string_view& text) {
  text_ = text;
  for (bool has_moved = true; has_moved && !text_.empty();) has_moved = read_next();
  text = std::exchange(text_, {});
  return std::exchange(json_, {});
}

bool ArgumentReader::read_next() {
  switch (stage_) {
    case Stage::json:
      return read_json();
    case Stage::between_parameters:
      return read_between_parameters();
    case Stage::key:
      return read_key();
    case Stage::bare_value:
      return read_bare_value();
    case Stage::literal:
      return read_literal();
    case Stage::string:
      return read_string();
    case Stage::done:
      break;
  }
  return false;
}

bool ArgumentReader::move_to(Stage stage, size_t used) {
  text_.remove_prefix(used);
  stage_ = stage;
  return true;
}

bool ArgumentReader::end_value(size_t used) {
  return move_to(brackets_.empty() ? Stage::between_parameters : Stage::literal, used);
}

bool ArgumentReader::read_json() {
  const char byte = text_[0];
  json_ += byte;
  if (std::exchange(is_escaped_, false)) return move_to(Stage::json, 1);
  is_escaped_ = !quote_.empty() && byte == '\\';
  if (byte == '"') quote_ = quote_.empty() ? "\"" : "";
  if (quote_.empty() && byte == '{') brackets_ += byte;
  if (quote_.empty() && byte == '}' && !brackets_.empty()) brackets_.pop_back();
  return move_to(brackets_.empty() ? Stage::done : Stage::json, 1);
}

bool ArgumentReader::read_between_parameters() {
  const std::string start = (has_parameters_ ? syntax_.separator : "") + syntax_.before_key;
  if (text_.size() < start.size() && start.starts_with(text_)) return false;
  // Where nothing announces a key, a closing bracket ends the list.
  if (!text_.starts_with(start) || text_[0] == ')' || text_[0] == '}') {
    json_ += '}';
    return move_to(Stage::done, 0);
  }
  if (std::exchange(has_parameters_, true)) json_ += ", ";
  return move_to(Stage::key, start.size());
}

bool ArgumentReader::read_key() {
  const bool is_nested = !brackets_.empty();
  if (is_nested && kBlanks.find(text_[0]) != std::string_view::npos) return move_to(Stage::key, 1);
  if (is_nested && text_[0] == '}') return move_to(Stage::literal, 0);
  const size_t end = text_.find(syntax_.after_key);
  if (end == std::string_view::npos) return false;
  const std::string key(text_.substr(0, end));
  json_ += fmt::format("\"{}\": ", json_escaped(key));
  const size_t used = end + syntax_.after_key.size();
  if (syntax_.kind != ArgumentSyntax::Kind::bare) return move_to(Stage::literal, used);

  value_types_ = types_ != nullptr ? types_->of(key) : json_types::kAll;
  // A value of the wrong type is of more use to the client as JSON than as a string.
  if ((value_types_ & json_types::kString) == 0) value_types_ = json_types::kAll;
  return move_to(Stage::bare_value, used);
}

bool ArgumentReader::read_bare_value() {
  const size_t found = text_.find(syntax_.after_value);
  const bool is_whole = found != std::string_view::npos;
  const size_t end = is_whole ? found : start_of_partial(text_, syntax_.after_value);
  std::string_view part = text_.substr(0, end);
  if (part.ends_with(syntax_.padding)) part.remove_suffix(syntax_.padding.size());
  value_ += part;

  if (quote_.empty()) {
    const std::string_view bare = trim(value_);
    if (is_whole && is_json_of(with_json_constants(bare), value_types_)) {
      json_ += with_json_constants(bare);
    } else if (is_whole || (!bare.empty() && (types_starting_with(bare[0]) & value_types_) == 0)) {
      quote_ = syntax_.after_value;
      json_ += '"';
    }
  }
  if (!quote_.empty()) json_ += json_escaped(std::exchange(value_, {}));
  if (!is_whole) {
    text_.remove_prefix(part.size());
    return false;
  }
  if (!std::exchange(quote_, {}).empty()) json_ += '"';
  value_.clear();
  return end_value(found + syntax_.after_value.size());
}

bool ArgumentReader::read_literal() {
  const char byte = text_[0];
  const bool is_delimited = syntax_.kind == ArgumentSyntax::Kind::delimited;
  if (is_delimited ? byte == syntax_.delimiter[0] : byte == '"' || byte == '\'') {
    if (text_.size() < syntax_.delimiter.size()) return false;
    quote_ = is_delimited ? syntax_.delimiter : std::string(1, byte);
    json_ += '"';
    return move_to(Stage::string, quote_.size());
  }
  if (kBlanks.find(byte) != std::string_view::npos) return move_to(Stage::literal, 1);
  if (byte == '[' || byte == '{') {
    brackets_ += byte;
    json_ += byte;
  } else if (!brackets_.empty() && (byte == ',' || byte == ':')) {
    json_ += {byte, ' '};
  } else if (!brackets_.empty() && (byte == ']' || byte == '}')) {
    brackets_.pop_back();
    json_ += byte;
    return end_value(1);
  } else {
    return read_word();
  }
  return move_to(is_delimited && brackets_.back() == '{' ? Stage::key : Stage::literal, 1);
}

bool ArgumentReader::read_word() {
  const size_t end = text_.find_first_of(",)]} \t\r\n");
  if (end == std::string_view::npos) return false;
  if (end == 0) return move_to(Stage::done, 0);
  json_ += with_json_constants(text_.substr(0, end));
  return end_value(end);
}

bool ArgumentReader::read_string() {
  const char byte = text_[0];
  if (std::exchange(is_escaped_, false)) {
    // JSON has the same escapes, except for the apostrophe's.
    if (byte != '\'') json_ += '\\';
    json_ += byte;
  } else if (text_.starts_with(quote_)) {
    json_ += '"';
    return end_value(std::exchange(quote_, {}).size());
  } else if (quote_.starts_with(text_)) {
    return false;
  } else if (byte == '\\' && syntax_.kind == ArgumentSyntax::Kind::python) {
    is_escaped_ = true;
  } else {
    json_ += json_escaped({&byte, 1});
  }
  return move_to(Stage::string, 1);
}

}  // namespace kbit::text
