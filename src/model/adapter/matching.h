// PEFT's rules for matching a LoraConfig against module paths.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "model/adapter/lora_config.h"
#include "text/tokenizer/pattern.h"

namespace kbit {

/// The path, and each suffix of it that follows a dot.
std::vector<std::string_view> suffixes_of(std::string_view path);

/// A regular expression that must match all of a text.
class FullMatch {
 public:
  /// `key` names its source in the Error for a malformed one.
  FullMatch(const std::string& regex, std::string_view key);

  bool operator()(std::string_view text) const;

 private:
  text::Pattern pattern_;
};

class ChoiceMatcher {
 public:
  ChoiceMatcher(const ModuleChoice& choice, std::string_view key);

  bool operator()(std::string_view path) const;
  bool lists_whole(std::string_view path) const { return names_.contains(path); }

 private:
  std::set<std::string, std::less<>> names_;
  std::optional<FullMatch> regex_;
};

/// What a config asks for each module. It refers to the config, whose targets are not "all-linear".
class TargetRules {
 public:
  explicit TargetRules(const LoraConfig& config);

  bool targets_module(std::string_view path) const;
  bool targets_parameter(std::string_view path) const { return parameters_(path); }
  bool saves(std::string_view path) const;
  int rank(std::string_view path) const;
  float scale(std::string_view path) const;

  /// The keys of the rank and alpha patterns that match none of `paths`.
  std::vector<std::string> unmatched_patterns(const std::vector<std::string>& paths) const;

 private:
  std::optional<int> layer_of(std::string_view path) const;

  const LoraConfig& config_;
  ChoiceMatcher targets_;
  ChoiceMatcher excluded_;
  ChoiceMatcher parameters_;
  std::vector<FullMatch> layer_lists_;
  std::vector<FullMatch> ranks_;
  std::vector<FullMatch> alphas_;
};

}  // namespace kbit
