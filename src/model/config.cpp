#include "model/config.h"

#include <cmath>
#include <limits>
#include <utility>

#include <nlohmann/json.hpp>

namespace kbit {
namespace {

// Each of these converts a JSON value. It returns null on success, or else a description of what it
// expected.

const char* read_value(const Json& json, bool& value) {
  if (!json.is_boolean()) return "true or false";
  value = json.get<bool>();
  return nullptr;
}

const char* read_value(const Json& json, int& value) {
  const double number = json.is_number() ? json.get<double>() : 0.5;
  if (number != std::floor(number) || std::fabs(number) > std::numeric_limits<int>::max()) {
    return "a whole number below 2^31";
  }
  value = static_cast<int>(number);
  return nullptr;
}

const char* read_value(const Json& json, float& value) {
  if (!json.is_number() || std::fabs(json.get<double>()) > std::numeric_limits<float>::max()) {
    return "a number";
  }
  value = json.get<float>();
  return nullptr;
}

const char* read_value(const Json& json, std::string& value) {
  if (!json.is_string()) return "a string";
  value = json.get<std::string>();
  return nullptr;
}

template <class T>
const char* read_value(const Json& json, std::vector<T>& values) {
  if (!json.is_array()) return read_value(json, values.emplace_back());
  for (const Json& item : json) {
    if (const char* expected = read_value(item, values.emplace_back())) return expected;
  }
  return nullptr;
}

}  // namespace

Config::Config(Json json, std::string origin)
    : json_(std::make_shared<Json>(std::move(json))), origin_(std::move(origin)) {}

Config Config::read(const fs::path& path) {
  return {read_json_object(path), path.string()};
}

std::vector<std::string> Config::keys() const {
  std::vector<std::string> names;
  for (const auto& item : json_->items()) names.push_back(item.key());
  return names;
}

Config Config::with_defaults(std::string_view defaults) const {
  Json merged = Json::parse(defaults);
  merged.update(*json_);
  return Config(std::move(merged), origin_).with_aliases(aliases_);
}

Config Config::with_aliases(std::map<std::string, std::string> aliases) const {
  Config config = *this;
  config.aliases_ = std::move(aliases);
  return config;
}

const std::string& Config::spelled(const std::string& key) const {
  const auto found = aliases_.find(key);
  return found != aliases_.end() ? found->second : key;
}

const Json* Config::find(const std::string& key) const {
  const auto found = json_->find(spelled(key));
  return found == json_->end() || found->is_null() ? nullptr : &*found;
}

std::string Config::shown(const std::string& key) const {
  const Json* value = find(key);
  return fmt::format("'{}' in {} is {}", spelled(key), origin_,
                     value != nullptr ? value->dump(-1, ' ', true).substr(0, 80) : "missing");
}

void Config::require(const std::string& key, std::string_view supported) const {
  if (has(key) && *find(key) != Json::parse(supported)) throw unsupported(key, supported);
}

Error Config::unsupported(const std::string& key, std::string_view supported) const {
  return error("{}, which is not supported", shown(key))
      .cure("choose a model where it is {}", supported);
}

Error Config::bad_value(const std::string& key, std::string_view expected) const {
  return error("{}, where {} is expected", shown(key), expected)
      .cure("correct it, or fetch the model again");
}

template <class T>
std::optional<T> Config::get(const std::string& key) const {
  const Json* json = find(key);
  if (json == nullptr) return std::nullopt;
  T value{};
  if (const char* expected = read_value(*json, value)) throw bad_value(key, expected);
  return value;
}

template std::optional<bool> Config::get(const std::string&) const;
template std::optional<int> Config::get(const std::string&) const;
template std::optional<float> Config::get(const std::string&) const;
template std::optional<std::string> Config::get(const std::string&) const;
template std::optional<std::vector<int>> Config::get(const std::string&) const;
template std::optional<std::vector<float>> Config::get(const std::string&) const;
template std::optional<std::vector<std::string>> Config::get(const std::string&) const;

int Config::size(const std::string& key, std::optional<int> fallback, int most) const {
  const int value = get<int>(key).value_or(fallback.value_or(0));
  if (value < 1 || value > most) throw bad_value(key, fmt::format("a number from 1 to {}", most));
  return value;
}

float Config::positive(const std::string& key, std::optional<float> fallback) const {
  const float value = get<float>(key).value_or(fallback.value_or(0));
  if (value <= 0) throw bad_value(key, "a number above zero");
  return value;
}

std::optional<std::pair<float, float>> Config::bounds(const std::string& key) const {
  const Json* json = find(key);
  if (json == nullptr) return std::nullopt;
  float low = -1;
  float high = -1;
  if (json->is_array() && json->size() == 2) {
    // A value that cannot be read stays negative.
    read_value(json->front(), low);
    read_value(json->back(), high);
    if (json->back() == Json::parse(R"({"__float__": "Infinity"})"))
      high = std::numeric_limits<float>::infinity();
  }
  if (low < 0 || high < low) throw bad_value(key, "a lower and an upper bound, from 0 on");
  return std::pair(low, high);
}

Config Config::section(const std::string& key) const {
  const Json* json = find(key);
  if (json != nullptr && !json->is_object()) throw bad_value(key, "an object");
  return {json != nullptr ? *json : Json::object(), fmt::format("'{}' of {}", key, origin_)};
}

}  // namespace kbit
