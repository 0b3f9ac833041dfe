#include "cli/config/config_file.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <ranges>
#include <utility>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>
#include <yaml-cpp/yaml.h>

#include "base/error.h"
#include "base/files.h"
#include "base/strings.h"
#include "base/utf8.h"

namespace kbit::cli {
namespace {

/// Web pages and word processors put this character into text that people copy from them.
constexpr std::string_view kNoBreakSpace = "\xC2\xA0";

class YamlConfig {
 public:
  using Entry = std::pair<std::string, std::vector<std::string>>;

  explicit YamlConfig(const std::string& path) : path_(path), content_(read_file(path)) {
    utf8::require_valid(content_, path_);
  }

  std::vector<Entry> read() {
    try {
      return entries_of(YAML::LoadAll(content_));
    } catch (const YAML::Exception& failure) {
      blame_no_break_space();
      throw error("{} is not valid YAML: {}", path_, failure.msg)
          .cure("correct it near line {}", failure.mark.line + 1);
    }
  }

 private:
  std::vector<Entry> entries_of(const std::vector<YAML::Node>& documents) {
    if (documents.empty()) return {};
    if (documents.size() > 1 || !(documents[0].IsMap() || documents[0].IsNull())) {
      blame_no_break_space();
      throw error("{} is not one mapping of options", path_).cure("write lines of `name: value`");
    }
    std::vector<Entry> entries;
    for (const auto& pair : documents[0]) {
      std::vector<std::string> values;
      if (pair.second.IsSequence()) {
        for (const YAML::Node& item : pair.second) values.push_back(as_typed(item));
      } else if (!pair.second.IsNull()) {
        values.push_back(as_typed(pair.second));
      }
      entries.emplace_back(key_of(pair.first), std::move(values));
    }
    return entries;
  }

  // Only the option knows whether `2e-4` or `no` is text, so a scalar stays as it is written.
  std::string as_typed(const YAML::Node& node) {
    return node.IsScalar() ? scalar_of(node) : as_json(node, 0).dump();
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
        json[key_of(child.first)] = as_json(child.second, depth + 1);
      } else {
        json.push_back(as_json(child, depth + 1));
      }
    }
    return json;
  }

  Json scalar_as_json(const YAML::Node& node) const {
    const bool unquoted = node.Tag() == "?";
    if (unquoted) {
      Json json = Json::parse(ascii_lower(node.Scalar()), nullptr, /*allow_exceptions=*/false);
      if (json.is_boolean() || json.is_number()) return json;
    }
    return scalar_of(node);
  }

  std::string scalar_of(const YAML::Node& node) const {
    const std::string& text = node.Scalar();
    if (node.Tag() == "?" && (text.starts_with(kNoBreakSpace) || text.ends_with(kNoBreakSpace)))
      throw no_break_space(node.Mark().line);
    return text;
  }

  std::string key_of(const YAML::Node& node) const {
    auto key = node.as<std::string>();
    if (node.Tag() == "?" && key.find(kNoBreakSpace) != std::string::npos)
      throw no_break_space(node.Mark().line);
    return key;
  }

  /// `line` counts from 0.
  Error no_break_space(std::int64_t line) const {
    return error(
               "line {} of {} has a no-break space (U+00A0), which YAML does not take for a space",
               line + 1, path_)
        .cure("replace it with an ordinary space");
  }

  /// Throws if a no-break space stands in a line's indentation or beside the colon of its key.
  void blame_no_break_space() const {
    for (size_t at = content_.find(kNoBreakSpace); at != std::string::npos;
         at = content_.find(kNoBreakSpace, at + 1)) {
      const std::string_view before = std::string_view(content_).substr(0, at);
      const std::string_view line = before.substr(before.rfind('\n') + 1);
      if (line.find(": ") == std::string_view::npos && line.find('#') == std::string_view::npos)
        throw no_break_space(std::ranges::count(before, '\n'));
    }
  }

  const std::string& path_;
  std::string content_;
  int nodes_ = 0;
};

std::optional<bool> yaml_boolean(std::string_view text) {
  const std::string word = ascii_lower(text);
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  return {};
}

}  // namespace

std::string ConfigKey::origin() const {
  return fmt::format("{} in {}", place, file);
}

std::string ConfigKey::describe() const {
  constexpr size_t kMaxShown = 40;
  const std::string value = fmt::format("{}", fmt::join(values, ", "));
  return value.size() > kMaxShown ? origin() : fmt::format("{} ({})", origin(), value);
}

bool ConfigKey::is_set() const {
  return values.size() > 1 || (values.size() == 1 && !values[0].empty() && values[0] != "{}");
}

bool ConfigKey::is_on() const {
  return is_set() && !is("false");
}

bool ConfigKey::is(std::string_view expected) const {
  if (values.size() != 1) return false;
  if (const auto wanted = to_number<double>(expected))
    return to_number<double>(values[0]) == wanted;
  if (const auto wanted = yaml_boolean(expected)) return yaml_boolean(values[0]) == wanted;
  return values[0] == expected;
}

std::string ConfigKey::text(std::string_view fallback) const {
  if (values.size() > 1) throw options::UsageError(origin() + " takes one value, not a list");
  return is_set() ? values[0] : std::string(fallback);
}

double ConfigKey::number(double fallback) const {
  if (!is_set()) return fallback;
  if (const auto parsed = to_number<double>(text())) return *parsed;
  throw options::Given{origin(), text()}.invalid("a number");
}

Json ConfigKey::object() const {
  const std::string value = text("{}");
  try {
    if (Json json = parse_json(value, origin()); json.is_object()) return json;
  } catch (const Error&) {
    // A value that is no JSON gets the same error as any other scalar.
  }
  throw options::Given{origin(), value}.invalid("a mapping");
}

std::vector<std::string> ConfigKey::names() const {
  std::vector<std::string> all;
  for (const std::string& value : values) {
    for (const auto part : std::views::split(value, ',')) {
      const std::string_view word = trim(std::string_view(part.begin(), part.end()));
      if (!word.empty()) all.emplace_back(word);
    }
  }
  return all;
}

std::vector<ConfigKey> ConfigKey::items() const {
  std::vector<ConfigKey> all;
  all.reserve(values.size());
  for (const std::string& value : values)
    all.push_back({name, {value}, fmt::format("{}[{}]", place, all.size()), file});
  return all;
}

ConfigSection ConfigSection::read(const std::string& path) {
  ConfigSection section(ConfigKey{.file = path});
  if (ascii_lower(path).ends_with(".json")) {
    section.add_all(read_json_object(path));
  } else {
    for (auto& [name, values] : YamlConfig(path).read()) section.add(name, std::move(values));
  }
  return section;
}

ConfigSection::ConfigSection(const ConfigKey& parent) : parent_(parent) {
  add_all(parent.object());
}

bool ConfigSection::has(std::string_view name) const {
  return std::ranges::find(keys_, name, &ConfigKey::name) != keys_.end();
}

ConfigKey ConfigSection::operator[](std::string_view name) const {
  const auto found = std::ranges::find(keys_, name, &ConfigKey::name);
  return found != keys_.end() ? *found : child(name);
}

void ConfigSection::drop_repeated_keys() {
  for (ConfigKey& key : std::exchange(keys_, {})) {
    std::erase_if(keys_, [&](const ConfigKey& earlier) { return earlier.name == key.name; });
    keys_.push_back(std::move(key));
  }
}

ConfigKey ConfigSection::child(std::string_view name) const {
  return {.name = std::string(name),
          .place = fmt::format("{}{}{}", parent_.place, parent_.place.empty() ? "" : ".", name),
          .file = parent_.file};
}

void ConfigSection::add(std::string_view name, std::vector<std::string> values) {
  keys_.emplace_back(child(name)).values = std::move(values);
}

void ConfigSection::add_all(const Json& object) {
  for (const auto& [name, value] : object.items()) {
    std::vector<std::string> values;
    if (!value.is_null()) {
      for (const Json& item : value.is_array() ? value : Json::array({value}))
        values.push_back(item.is_string() ? item.get<std::string>() : item.dump());
    }
    add(name, std::move(values));
  }
}

}  // namespace kbit::cli
