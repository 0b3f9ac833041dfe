// Adapters of PEFT's task type SEQ_CLS, which hold a score head beside their LoRA factors.
#pragma once

#include <optional>
#include <vector>

#include "formats/repository.h"
#include "model/adapter/adapter_base.h"
#include "model/adapter/lora_config.h"
#include "model/adapter/peft_adapter.h"
#include "model/loading/plan.h"
#include "model/score_head.h"

namespace kbit {

/// The score head that an adapter gives the checkpoint whose config is `base`, if it has one. PEFT
/// saves only its weights. The rest comes from kbit's record, or else from a config.json in the
/// adapter's folder, or else from the base.
std::optional<ScoreHead> saved_score_head(const Repository& adapter, const AdapterBase& recorded,
                                          const Config& base, const Family& family);

/// Whether an adapter's tensors include a score head.
bool has_score_head(const TensorIndex& adapter);

/// Lists the score head of a classifier in `modules_to_save`, and sets the task type. It removes
/// the names that PEFT lists there for the heads of other architectures.
void save_score_head(LoraConfig& config);
/// Takes the score head out of a saved adapter's plan, and returns its weight.
std::vector<float> take_score_weight(AdapterPlan& plan);

/// Takes what an adapter of a language model has for the LM head out of its config and its
/// `tensors`, so that it can be the start of a classifier.
void drop_lm_head(LoraConfig& config, TensorIndex& tensors, const Family& family);

}  // namespace kbit
