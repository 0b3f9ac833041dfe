// Reads large JSON files with simdjson, and names the place of each error.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <simdjson.h>

#include "base/error.h"

namespace kbit::text {

namespace dom = simdjson::dom;

/// A value of the file, with its path for messages.
class Field {
 public:
  Field(dom::element value, std::string path) : value_(value), path_(std::move(path)) {}

  /// Null counts as absent.
  std::optional<Field> find(std::string_view key) const {
    dom::element member;
    if (object()[key].get(member) != simdjson::SUCCESS || member.is_null()) return {};
    return Field(member, path_of(key));
  }

  Field operator[](std::string_view key) const {
    if (std::optional<Field> member = find(key)) return std::move(*member);
    throw malformed(fmt::format("{} is missing", path_of(key)));
  }

  std::vector<Field> items() const {
    std::vector<Field> fields;
    for (const dom::element item : array()) {
      fields.emplace_back(item, fmt::format("{}[{}]", path_, fields.size()));
    }
    return fields;
  }

  dom::object object() const { return as<dom::object>("an object"); }
  dom::array array() const { return as<dom::array>("a list"); }
  std::string string() const { return std::string(as<std::string_view>("a string")); }
  std::uint64_t count() const { return as<std::uint64_t>("a whole number"); }
  double number() const { return as<double>("a number"); }

  bool flag(std::string_view key, bool fallback = false) const {
    const std::optional<Field> member = find(key);
    return member ? member->as<bool>("true or false") : fallback;
  }

  /// Returns the value in `choices` that this string names.
  template <class T>
  T choice(std::initializer_list<std::pair<std::string_view, T>> choices) const {
    const std::string name = string();
    for (const auto& [candidate, value] : choices) {
      if (candidate == name) return value;
    }
    throw unsupported();
  }

  Error unsupported(std::string_view when = "") const {
    return error("{} is {}, which kbit does not implement{}", path_, simdjson::minify(value_), when)
        .cure("use a model with one of the tokenizers that docs/text.md lists");
  }

  static Error malformed(std::string_view cause) {
    return error("{}", cause).cure("correct the file, or fetch it again");
  }

  std::string path() const { return path_.empty() ? "the content" : path_; }

 private:
  template <class T>
  T as(std::string_view expected) const {
    T result{};
    if (value_.get(result) == simdjson::SUCCESS) return result;
    throw malformed(fmt::format("{} is not {}", path(), expected));
  }

  std::string path_of(std::string_view key) const {
    return fmt::format("{}{}{}", path_, path_.empty() ? "" : ".", key);
  }

  dom::element value_;
  std::string path_;
};

/// The result lives in `parser`.
inline Field parse_root(dom::parser& parser, std::string_view json) {
  dom::element root;
  if (const simdjson::error_code failure = parser.parse(simdjson::padded_string(json)).get(root)) {
    throw error("the content is not valid JSON: {}", simdjson::error_message(failure))
        .cure("correct it, or fetch it again if it was cut short");
  }
  return {root, ""};
}

}  // namespace kbit::text
