#pragma once

#include <optional>
#include <vector>

#include "backend/sampling.h"
#include "kbit/model.h"
#include "model/config.h"

namespace kbit {

/// How a checkpoint asks to be sampled, and where its answers end.
class GenerationConfig {
 public:
  /// From `config.json`, and from `generation_config.json` if there is one.
  GenerationConfig(const Config& model, const std::optional<Config>& generation);

  const std::vector<TokenId>& end_ids() const { return end_ids_; }
  /// The caller's options over the checkpoint's defaults, checked.
  Sampling sampling(const GenerateOptions& options) const;

 private:
  std::vector<TokenId> end_ids_;
  bool do_sample_ = false;
  Sampling defaults_{.temperature = 1};
};

}  // namespace kbit
