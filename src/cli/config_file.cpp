#include "cli/config_file.h"

#include <nlohmann/json.hpp>
#include <yaml-cpp/yaml.h>

#include "base/error.h"
#include "base/files.h"
#include "base/json.h"
#include "base/strings.h"
#include "base/utf8.h"

namespace kbit::cli {
namespace {

std::vector<ConfigEntry> read_json_config(const std::string& path) {
  std::vector<ConfigEntry> entries;
  const Json root = read_json_object(path);
  for (const auto& [key, value] : root.items()) {
    ConfigEntry& entry = entries.emplace_back(ConfigEntry{.key = key});
    if (value.is_null()) continue;
    for (const Json& item : value.is_array() ? value : Json::array({value})) {
      entry.values.push_back(item.is_string() ? item.get<std::string>() : item.dump());
    }
  }
  return entries;
}

class YamlConfig {
 public:
  explicit YamlConfig(const std::string& path) : path_(path) {}

  std::vector<ConfigEntry> read() {
    const std::string content = read_file(path_);
    utf8::require_valid(content, path_);
    const std::vector<YAML::Node> documents = YAML::LoadAll(content);
    if (documents.empty()) return {};
    if (documents.size() > 1 || !(documents[0].IsMap() || documents[0].IsNull())) {
      throw error("{} is not one mapping of options", path_).cure("write lines of `name: value`");
    }
    std::vector<ConfigEntry> entries;
    for (const auto& pair : documents[0]) {
      ConfigEntry& entry = entries.emplace_back(ConfigEntry{.key = pair.first.as<std::string>()});
      if (pair.second.IsSequence()) {
        for (const YAML::Node& item : pair.second) entry.values.push_back(as_typed(item));
      } else if (!pair.second.IsNull()) {
        entry.values.push_back(as_typed(pair.second));
      }
    }
    return entries;
  }

 private:
  // Only the option knows whether `2e-4` or `no` is text, so a scalar stays as it is written.
  std::string as_typed(const YAML::Node& node) {
    return node.IsScalar() ? node.Scalar() : as_json(node, 0).dump();
  }

  Json as_json(const YAML::Node& node, int depth) {
    // YAML aliases let a short file describe a huge or endless tree.
    constexpr int kMaxDepth = 100;
    constexpr int kMaxNodes = 100'000;
    if (depth > kMaxDepth || ++nodes_ > kMaxNodes) {
      throw error("{} has more than {} levels or {} values", path_, kMaxDepth, kMaxNodes);
    }
    if (node.IsScalar()) return scalar_as_json(node);
    if (node.IsNull()) return nullptr;
    Json json = node.IsMap() ? Json::object() : Json::array();
    for (const auto& child : node) {
      if (node.IsMap()) {
        json[child.first.as<std::string>()] = as_json(child.second, depth + 1);
      } else {
        json.push_back(as_json(child, depth + 1));
      }
    }
    return json;
  }

  static Json scalar_as_json(const YAML::Node& node) {
    const bool unquoted = node.Tag() == "?";
    if (unquoted) {
      Json json = Json::parse(ascii_lower(node.Scalar()), nullptr, /*allow_exceptions=*/false);
      if (json.is_boolean() || json.is_number()) return json;
    }
    return node.Scalar();
  }

  const std::string& path_;
  int nodes_ = 0;
};

}  // namespace

std::vector<ConfigEntry> read_config_file(const std::string& path) {
  if (ascii_lower(path).ends_with(".json")) return read_json_config(path);
  try {
    return YamlConfig(path).read();
  } catch (const YAML::Exception& failure) {
    throw error("{} is not valid YAML: {}", path, failure.msg)
        .cure("correct it near line {}", failure.mark.line + 1);
  }
}

}  // namespace kbit::cli
