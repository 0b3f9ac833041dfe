#include "model/adapter/saved_head.h"

#include <algorithm>
#include <string>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "model/adapter/adapter_tensor.h"

namespace kbit {
namespace {

std::string score_tensor_name() {
  return fmt::format("{}{}.weight", kPeftPrefix, kScoreHeadPath);
}

/// The head as far as the files other than kbit's own describe it.
ScoreHead described_head(const Repository& adapter, const Config& base, const Family& family,
                         int outputs) {
  const std::optional<fs::path> beside = adapter.find("config.json");
  const Config config = beside ? Config::read(*beside) : base;
  ScoreHead head = ScoreHead::read(config, outputs);
  if (head.outputs() != outputs) head = ScoreHead::read(Config(Json::object(), ""), outputs);
  head.pad_token_id = family.text_config(config).get<int>("pad_token_id");
  return head;
}

}  // namespace

bool has_score_head(const TensorIndex& adapter) {
  return adapter.contains(score_tensor_name());
}

std::optional<ScoreHead> saved_score_head(const Repository& adapter, const AdapterBase& recorded,
                                          const Config& base, const Family& family) {
  if (adapter.is_gguf()) return {};
  const auto task = Config::read(adapter.require(kAdapterConfigFile)).get<std::string>("task_type");
  if (task == "TOKEN_CLS" || task == "QUESTION_ANS") {
    throw error("the adapter {} has the task_type {}, which is not supported", adapter.name(),
                *task)
        .cure("use one for CAUSAL_LM or SEQ_CLS");
  }
  const std::optional<ScoreHead> own = ScoreHead::of(base, family);
  const TensorIndex tensors = read_adapter_tensors(adapter);
  if (!has_score_head(tensors)) {
    if (task != "SEQ_CLS" || own) return {};
    throw error("the adapter {} is for SEQ_CLS, but neither it nor its base has a score head",
                adapter.name())
        .cure("save it again with '{}' in modules_to_save", kScoreHeadPath);
  }
  const StoredTensor& weight = tensors.at(score_tensor_name());
  if (weight.shape.size() != 2 || weight.shape[0] < 1 || weight.shape[0] > ScoreHead::kMaxOutputs) {
    throw error("tensor {} in {} is [{}], where a score head is [labels, hidden size]", weight.name,
                weight.path.string(), fmt::join(weight.shape, ", "))
        .cure("save the adapter again, with an unquantized head");
  }
  const auto outputs = static_cast<int>(weight.shape[0]);
  ScoreHead head =
      recorded.score_head ? *recorded.score_head : described_head(adapter, base, family, outputs);
  head.is_new = !own || own->outputs() != head.outputs();
  return head;
}

void save_score_head(LoraConfig& config) {
  std::erase_if(config.modules_to_save, [](const std::string& name) {
    return name == "classifier" || name == "pre_classifier" || name == kScoreHeadPath;
  });
  config.modules_to_save.emplace_back(kScoreHeadPath);
  config.is_for_sequence_classification = true;
}

std::vector<float> take_score_weight(AdapterPlan& plan) {
  const auto head = std::ranges::find(plan.tensors, score_tensor_name(), &AdapterTensor::name);
  KBIT_CHECK(head != plan.tensors.end() && head->stored);
  std::vector<float> weight = head->from_stored(*head->stored);
  plan.tensors.erase(head);
  return weight;
}

void drop_lm_head(LoraConfig& config, TensorIndex& tensors, const Family& family) {
  const std::string path = family.name_of({ModuleName::head});
  const auto is_head = [&](const std::string& name) { return lies_within(path, name); };
  std::erase_if(config.modules_to_save, is_head);
  std::erase_if(config.target_modules.names, is_head);
  std::erase_if(config.trainable_tokens, [&](const auto& entry) { return is_head(entry.first); });
  std::erase_if(tensors, [&](const auto& entry) { return lies_within(entry.first, path); });
}

}  // namespace kbit
