#include "base/json.h"

#include <algorithm>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "base/json_numbers.h"

namespace kbit {
namespace {

/// Builds a value from the parser's events. The library's own builder has no bound on depth, and
/// takes quadratic time on a large object, such as a config's thousands of added tokens.
class JsonBuilder final : public nlohmann::json_sax<Json> {
 public:
  JsonBuilder(std::string_view what, bool keeps_spelling)
      : what_(what), keeps_spelling_(keeps_spelling) {}

  Json finish() { return std::move(open_.front().values.front()); }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_unsigned(number_unsigned_t value) override { return add(value); }
  bool number_float(number_float_t value, const string_t& text) override {
    // Printers disagree on when and how to write an exponent.
    if (!keeps_spelling_ || (text.find('e') == string_t::npos && Json(value).dump() == text))
      return add(value);
    Json::binary_t::container_type spelling(text.begin(), text.end());
    // The parser has put the locale's decimal point in.
    std::ranges::replace(spelling, ',', '.');
    return add(Json::binary(std::move(spelling)));
  }
  bool string(string_t& value) override { return add(std::move(value)); }
  bool binary(binary_t& value) override { return add(std::move(value)); }

  bool start_array(size_t /*size*/) override {
    // Depth is limited because copying and printing a value are recursive.
    constexpr size_t kMaxDepth = 200;
    if (open_.size() > kMaxDepth) {
      throw error("{} is nested more than {} levels deep", what_, kMaxDepth);
    }
    open_.emplace_back();
    return true;
  }
  bool end_array() override { return close(std::move(open_.back().values)); }

  bool start_object(size_t size) override { return start_array(size); }
  bool key(string_t& name) override {
    open_.back().keys.push_back(std::move(name));
    return true;
  }
  bool end_object() override {
    auto& [keys, values] = open_.back();
    Json::object_t members;
    members.reserve(keys.size());
    // A repeated key keeps its first place and its last value.
    std::unordered_map<std::string_view, Json*> seen;
    for (size_t i = 0; i < keys.size(); ++i) {
      Json*& member = seen[keys[i]];
      if (member == nullptr) member = &members.emplace_back(keys[i], nullptr).second;
      *member = std::move(values[i]);
    }
    return close(std::move(members));
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& failure) override {
    const std::string_view message = failure.what();
    throw error("{} is not valid JSON: {}", what_, message.substr(message.find("] ") + 2, 300))
        .cure("correct it, or fetch it again if it was cut short");
  }

 private:
  struct Container {
    std::vector<std::string> keys;
    Json::array_t values;
  };

  bool add(Json value) {
    open_.back().values.push_back(std::move(value));
    return true;
  }
  bool close(Json container) {
    open_.pop_back();
    return add(std::move(container));
  }

  std::string_view what_;
  bool keeps_spelling_;
  /// The stack of open containers. The bottom entry holds only the root value.
  std::vector<Container> open_ = std::vector<Container>(1);
};

/// transformers 4 wrote a bare Infinity into configs, which is not JSON. This gives it the spelling
/// of transformers 5.
std::string with_tagged_infinities(std::string text) {
  constexpr std::string_view kBare = "Infinity";
  if (text.find(kBare) == std::string::npos) return text;
  std::string result;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (!in_string && std::string_view(text).substr(i).starts_with(kBare)) {
      result += R"({"__float__": "Infinity"})";
      i += kBare.size() - 1;
      continue;
    }
    result += text[i];
    if (text[i] == '"') in_string = !in_string;
    if (text[i] == '\\' && i + 1 < text.size()) result += text[++i];
  }
  return result;
}

}  // namespace

Json parse_json(std::string_view text, std::string_view what) {
  JsonBuilder builder(what, /*keeps_spelling=*/false);
  Json::sax_parse(text, &builder);
  return builder.finish();
}

Json parse_json_as_spelled(std::string_view text, std::string_view what) {
  JsonBuilder builder(what, /*keeps_spelling=*/true);
  Json::sax_parse(text, &builder);
  return builder.finish();
}

Json read_json_object(const fs::path& path, size_t most_bytes) {
  Json json = parse_json(with_tagged_infinities(read_file(path, most_bytes)), path.string());
  if (!json.is_object()) {
    throw error("{} holds a JSON {}, where an object is expected", path.string(), json.type_name());
  }
  return json;
}

void write_json_file(const fs::path& path, const Json& json) {
  write_file(path, json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
}

}  // namespace kbit
