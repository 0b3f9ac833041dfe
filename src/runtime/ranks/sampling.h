// Sampling completions under data parallelism. Each replica samples its part with an engine of its
// own. The driver's replica repeats the driver's forward passes, as in inference. All ranks of any
// other replica run the same engine side by side, and agree because they see the same logits.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "dist/message.h"
#include "runtime/completion_sampler.h"

namespace kbit::ranks {

/// Returns the completions in the order of the prompts and their seeds. Several replicas, if
/// `decoder` drives any, each sample about as many. The memory pool is released first, so that the
/// KV cache can take the place of a training step's activations.
std::vector<SampledCompletion> sample_completions(Backend& backend, Decoder& decoder,
                                                  const std::shared_ptr<const Adapter>& adapter,
                                                  const SamplerSettings& settings,
                                                  std::span<const SamplerPrompt> prompts);

/// A worker's side of Command::start_sampling, after the adapter's id.
std::unique_ptr<CompletionSampler> start_sampling(Message& command, Backend& backend,
                                                  Decoder& decoder,
                                                  std::shared_ptr<const Adapter> adapter);
/// A worker's reply to Command::continue_sampling.
Message continue_sampling(CompletionSampler& sampler);
/// A worker's reply to Command::end_sampling.
Message end_sampling(CompletionSampler& sampler);

}  // namespace kbit::ranks
