#include "train/trained_tokens.h"

#include "train/untrained_tokens.h"

namespace kbit {
namespace {

TrainedTokens tokens_in(const fs::path& checkpoint, const LoadPlan& model) {
  TrainedTokens tokens;
  for (const auto& [name, ids] :
       LoraConfig::read(Config::read(checkpoint / kAdapterConfigFile)).trainable_tokens) {
    if (model.modules.front().path.ends_with(name)) {
      tokens.embedding = ids;
    } else if (model.modules.back().path.ends_with(name)) {
      tokens.head = ids;
    }
  }
  return tokens;
}

}  // namespace

TrainedTokens tokens_to_train(const OpenedModel& opened, const TrainOptions& options,
                              const train::ModelText& text, const train::TrainingData& data,
                              const std::optional<fs::path>& checkpoint) {
  const LoadPlan model = opened.plan();
  if (checkpoint) return tokens_in(*checkpoint, model);
  if (!options.train_untrained_tokens || !opened.tensors) return {};

  const bool has_lm_head = model.spec.head.labels == 0;
  std::vector<bool> occurs(model.spec.vocab_size);
  std::vector<bool> is_target(model.spec.vocab_size);
  for (const train::Example& example : data.train.examples) {
    for (size_t i = 0; i < example.ids.size(); ++i) {
      occurs[example.ids[i]] = true;
      if (example.trained[i] && has_lm_head) is_target[example.ids[i]] = true;
    }
  }
  // A chat template's special tokens need embeddings, even if they are never targets.
  const auto& added = text.tokenizer->pipeline().added_tokens.by_id();
  std::set<TokenId> targets;
  std::set<TokenId> reserved;
  for (TokenId id = 0; id < model.spec.vocab_size; ++id) {
    if (is_target[id]) targets.insert(id);
    if (occurs[id] && (added.contains(id) || text.tokenizer->is_special(id))) reserved.insert(id);
  }
  std::set<TokenId> inputs = targets;
  inputs.insert(reserved.begin(), reserved.end());

  ModuleReader reader(*opened.backend);
  const AdapterPlan none;
  const auto untrained_in = [&](const ModulePlan& module, const std::set<TokenId>& ids) {
    DequantizedRows table =
        base_rows(opened.adapter_plan ? *opened.adapter_plan : none, model, module.spec.id, reader);
    return train::untrained_tokens(table, module.spec, ids, reserved);
  };
  TrainedTokens tokens{.embedding = untrained_in(model.modules.front(), inputs)};
  if (!has_lm_head) return tokens;
  tokens.head = model.saves_tied() ? tokens.embedding : untrained_in(model.modules.back(), targets);
  return tokens;
}

}  // namespace kbit
