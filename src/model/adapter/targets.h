// Resolves the LoRA targets whose meaning depends on the model.
#pragma once

#include <string>
#include <vector>

#include "model/adapter/lora_config.h"
#include "model/adapter/sites.h"

namespace kbit {

/// Turns "all-linear" and absent targets into names. In the families where PEFT does so, moves the
/// names of stacked experts to `target_parameters`, with twice the rank and alpha for gate and up
/// together.
void resolve_targets(LoraConfig& config, const std::vector<Site>& sites, const Family& family);

/// Replaces a regular expression in `target_modules` by the paths that it matches. PEFT would fail
/// on the other things that it may match, such as norms, and widen it on a model with experts.
void spell_out_targets(LoraConfig& config, const std::vector<Site>& sites, const Family& family);

/// Throws if a target is one of Family::refused_targets.
void require_targets_that_peft_accepts(const LoraConfig& config, const std::vector<Site>& sites,
                                       const Family& family);

/// Replaces each entry of `modules_to_save` that also matches a tower's module by the paths that it
/// matches in the text model. PEFT would otherwise look for that module's weights in the adapter.
void keep_saved_modules_out_of_towers(LoraConfig& config, const std::vector<Site>& sites,
                                      const LoadPlan& model);

/// The config's names that match no site, each with its key. `other_paths` count as matches too.
std::vector<std::string> unmatched_targets(const LoraConfig& config, const std::vector<Site>& sites,
                                           const std::vector<std::string>& other_paths);

}  // namespace kbit
