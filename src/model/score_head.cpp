#include "model/score_head.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "base/strings.h"

namespace kbit {
namespace {

constexpr const char* kHeadInputKey = "kbit_head_input";

/// In the order of ProblemType.
constexpr auto kProblemTypes = std::to_array<std::string_view>(
    {"single_label_classification", "multi_label_classification", "regression"});
/// In the order of ScoreHead::Input.
constexpr auto kHeadInputs = std::to_array<std::string_view>({"text", "text_with_eos", "chat"});

template <class Enum>
Enum read_head_setting(const Config& keys, const std::string& key,
                       std::span<const std::string_view> names, Enum fallback) {
  const auto name = keys.get<std::string>(key);
  if (!name) return fallback;
  const auto found = std::ranges::find(names, *name);
  if (found == names.end())
    throw keys.bad_value(key, fmt::format("one of {}", fmt::join(names, ", ")));
  return static_cast<Enum>(found - names.begin());
}

std::vector<std::string> read_labels(const Config& keys, int outputs) {
  const Config names = keys.section("id2label");
  std::vector<std::string> labels(names.json().empty() ? outputs : names.json().size());
  for (size_t id = 0; id < labels.size(); ++id) labels[id] = fmt::format("LABEL_{}", id);
  for (const auto& [key, name] : names.json().items()) {
    const std::optional<size_t> id = to_number<size_t>(key);
    if (!id || *id >= labels.size())
      throw keys.bad_value("id2label", "an object whose keys count from 0");
    labels[*id] = name.is_string() ? name.get<std::string>() : name.dump();
  }
  return labels;
}

}  // namespace

std::string_view name_of(ProblemType type) {
  return kProblemTypes.at(static_cast<size_t>(type));
}

std::optional<ScoreHead> ScoreHead::of(const Config& config, const Family& family) {
  const auto is_classifier = [&](const std::string& name) { return family.is_classifier(name); };
  if (std::ranges::none_of(config.list<std::string>("architectures"), is_classifier)) return {};
  ScoreHead head = read(config, config.size("num_labels", 2, kMaxOutputs));
  head.pad_token_id = family.text_config(config).get<int>("pad_token_id");
  return head;
}

ScoreHead ScoreHead::read(const Config& keys, int outputs) {
  ScoreHead head{.labels = read_labels(keys, outputs),
                 .pad_token_id = keys.get<int>("pad_token_id"),
                 .input = read_head_setting(keys, kHeadInputKey, kHeadInputs, Input::text),
                 .is_new = keys.flag(kNewHeadKey)};
  head.problem_type =
      read_head_setting(keys, "problem_type", kProblemTypes,
                        head.outputs() == 1 ? ProblemType::regression : ProblemType::single_label);
  head.has_sigmoid_score = head.outputs() == 1 && keys.get<std::string>("problem_type") !=
                                                      name_of(ProblemType::regression);
  // The softmax of a single logit is always 1, so only the logit itself says anything.
  if (head.outputs() == 1 && head.problem_type == ProblemType::single_label)
    head.problem_type = ProblemType::regression;
  return head;
}

Json ScoreHead::to_json() const {
  Json names = Json::object();
  for (size_t id = 0; id < labels.size(); ++id) names[std::to_string(id)] = labels[id];
  Json json{{"id2label", std::move(names)},
            {"problem_type", name_of(problem_type)},
            {kHeadInputKey, kHeadInputs.at(static_cast<size_t>(input))}};
  if (pad_token_id) json["pad_token_id"] = *pad_token_id;
  if (is_new) json[kNewHeadKey] = true;
  return json;
}

Config ScoreHead::applied_to(const Config& base, const Family& family) const {
  Json json = base.json();
  json.erase("num_labels");
  json.update(to_json());
  json["architectures"] = Json::array({family.classifier_class()});
  Json ids = Json::object();
  for (size_t id = 0; id < labels.size(); ++id) ids[labels[id]] = id;
  json["label2id"] = std::move(ids);
  // transformers looks for the pad token in a wrapper's text config.
  Json& text = family.text_config(json);
  text.erase("pad_token_id");
  if (pad_token_id) text["pad_token_id"] = *pad_token_id;
  return {std::move(json), base.origin()};
}

std::span<const TokenId> ScoreHead::pooled(std::span<const TokenId> ids) const {
  while (ids.size() > 1 && ids.back() == pad_token_id) ids = ids.first(ids.size() - 1);
  return ids;
}

std::vector<float> ScoreHead::probabilities(std::span<const float> logits) const {
  if (problem_type == ProblemType::regression) return {};
  std::vector<float> values(logits.begin(), logits.end());
  if (problem_type == ProblemType::multi_label) {
    for (float& value : values) value = 1 / (1 + std::exp(-value));
    return values;
  }
  const float largest = std::ranges::max(logits);
  for (float& value : values) value = std::exp(value - largest);
  const double sum = std::accumulate(values.begin(), values.end(), 0.0);
  for (float& value : values) value = static_cast<float>(value / sum);
  return values;
}

}  // namespace kbit
