#include "model/adapter/matching.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include <fmt/format.h>

#include "model/families/families.h"

namespace kbit {
namespace {

text::Pattern anchored(const std::string& regex, std::string_view key) {
  try {
    // The pattern is compiled alone first, so that an error shows it as the user wrote it.
    text::Pattern::regex(regex);
    return text::Pattern::regex(fmt::format(R"(\A(?:{})\z)", regex));
  } catch (const Error& failure) {
    throw error("in {}, {}", key, failure.cause()).cure("correct it");
  }
}

bool matches_an_ending(const FullMatch& regex, std::string_view path) {
  return std::ranges::any_of(suffixes_of(path), std::cref(regex));
}

template <class T>
T value_by_pattern(const ByPattern<T>& values, const std::vector<FullMatch>& patterns,
                   std::string_view path, T fallback) {
  for (size_t i = 0; i < patterns.size(); ++i) {
    if (matches_an_ending(patterns[i], path)) return values[i].second;
  }
  return fallback;
}

}  // namespace

std::vector<std::string_view> suffixes_of(std::string_view path) {
  std::vector<std::string_view> suffixes{path};
  for (size_t i = 0; i < path.size(); ++i) {
    if (path[i] == '.') suffixes.push_back(path.substr(i + 1));
  }
  return suffixes;
}

FullMatch::FullMatch(const std::string& regex, std::string_view key)
    : pattern_(anchored(regex, key)) {}

bool FullMatch::operator()(std::string_view text) const {
  bool found = false;
  pattern_.find_all(text, [&](text::ByteRange) { found = true; });
  return found;
}

ChoiceMatcher::ChoiceMatcher(const ModuleChoice& choice, std::string_view key)
    : names_(choice.names.begin(), choice.names.end()) {
  if (choice.regex) regex_.emplace(*choice.regex, key);
}

bool ChoiceMatcher::operator()(std::string_view path) const {
  if (regex_) return (*regex_)(path);
  return std::ranges::any_of(suffixes_of(path), [&](auto end) { return names_.contains(end); });
}

TargetRules::TargetRules(const LoraConfig& config)
    : config_(config),
      targets_(config.target_modules, "target_modules"),
      excluded_(config.exclude_modules, "exclude_modules"),
      parameters_({config.target_parameters}, "target_parameters") {
  for (const std::string& regex : config.layers_pattern)
    layer_lists_.emplace_back(regex, "layers_pattern");
  for (const auto& [regex, value] : config.rank_pattern) ranks_.emplace_back(regex, "rank_pattern");
  for (const auto& [regex, value] : config.alpha_pattern)
    alphas_.emplace_back(regex, "alpha_pattern");
}

bool TargetRules::targets_module(std::string_view path) const {
  if (!targets_(path) || excluded_(path) || saves(path)) return false;
  if (config_.layers_to_transform.empty() || targets_.lists_whole(path)) return true;
  const std::optional<int> layer = layer_of(path);
  return layer && std::ranges::count(config_.layers_to_transform, *layer) > 0;
}

bool TargetRules::saves(std::string_view path) const {
  return std::ranges::any_of(config_.modules_to_save,
                             [&](const std::string& name) { return lies_within(path, name); });
}

int TargetRules::rank(std::string_view path) const {
  return value_by_pattern(config_.rank_pattern, ranks_, path, config_.r);
}

float TargetRules::scale(std::string_view path) const {
  const double alpha = value_by_pattern(config_.alpha_pattern, alphas_, path, config_.alpha);
  const double r = rank(path);
  return static_cast<float>(alpha / (config_.use_rslora ? std::sqrt(r) : r));
}

std::vector<std::string> TargetRules::unmatched_patterns(
    const std::vector<std::string>& paths) const {
  std::vector<std::string> idle;
  const auto check = [&](const auto& values, const std::vector<FullMatch>& patterns) {
    for (size_t i = 0; i < patterns.size(); ++i) {
      const auto matches = [&](const auto& path) { return matches_an_ending(patterns[i], path); };
      if (std::ranges::none_of(paths, matches)) idle.push_back(values[i].first);
    }
  };
  check(config_.rank_pattern, ranks_);
  check(config_.alpha_pattern, alphas_);
  return idle;
}

std::optional<int> TargetRules::layer_of(std::string_view path) const {
  for (const std::string_view rest : suffixes_of(path)) {
    int number = 0;
    const char* end = std::from_chars(rest.data(), rest.data() + rest.size(), number).ptr;
    if (rest.size() == path.size() || !rest.substr(end - rest.data()).starts_with('.')) continue;
    const std::string_view list = path.substr(0, path.size() - rest.size() - 1);
    const auto names_list = [&](const FullMatch& regex) { return matches_an_ending(regex, list); };
    if (layer_lists_.empty() || std::ranges::any_of(layer_lists_, names_list)) return number;
  }
  return std::nullopt;
}

}  // namespace kbit
