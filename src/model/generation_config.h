#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backend/sampling.h"
#include "formats/repository.h"
#include "kbit/model.h"
#include "model/config.h"

namespace kbit {

/// The members of `config.json` that say how to generate. They count only where there is no
/// `generation_config.json`, so whoever creates that file must start it with them.
Json generation_keys_in(const Config& model);

/// Returns `generation_config.json`, or what a GGUF file has in its place: its stop tokens, and the
/// sampling parameters that it recommends.
std::optional<Config> find_generation_config(const Repository& repository);

/// A checkpoint's default sampling parameters and end-of-sequence tokens.
class GenerationConfig {
 public:
  /// From `config.json`, and from `generation_config.json` if there is one.
  GenerationConfig(const Config& model, const std::optional<Config>& own_file);

  const std::vector<TokenId>& end_ids() const { return end_ids_; }
  /// The keys that would change the output in transformers, and are not applied here.
  const std::vector<std::string>& unsupported_keys() const { return unsupported_keys_; }
  /// Names the file of the sampling keys in messages.
  const std::string& origin() const { return origin_; }

  /// This config with vLLM's defaults in place of transformers': it samples whatever `do_sample`
  /// says, and has no top-k unless the checkpoint sets one. `overrides` replace the checkpoint's
  /// sampling parameters and lengths, and their `max_tokens` is a limit as well.
  GenerationConfig for_serving(const GenerateOptions& overrides = {}) const;
  /// The defaults, unchecked, as they apply when the model samples.
  GenerateOptions defaults() const;

  // These apply the caller's options over the checkpoint's defaults. A default is checked only if
  // it is used.
  SamplingParams sampling(const GenerateOptions& options) const;
  int max_tokens(const GenerateOptions& options) const;
  int min_tokens(const GenerateOptions& options) const;
  std::vector<std::string> stop(const GenerateOptions& options) const;

 private:
  std::string origin_;
  std::vector<TokenId> end_ids_;
  std::vector<std::string> unsupported_keys_;
  bool do_sample_ = false;
  bool has_top_k_ = false;
  SamplingParams defaults_{.temperature = 1};
  std::optional<int> max_tokens_;
  std::optional<int> min_tokens_;
  bool limits_max_tokens_ = false;
  std::vector<std::string> stop_;
};

}  // namespace kbit
