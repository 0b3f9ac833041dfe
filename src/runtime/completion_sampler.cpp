#include "runtime/completion_sampler.h"

#include <utility>

namespace kbit {

CompletionSampler::CompletionSampler(Backend& backend, Decoder& decoder,
                                     std::shared_ptr<const Adapter> adapter,
                                     SamplerSettings settings, std::vector<SamplerPrompt> prompts)
    : settings_(std::move(settings)),
      prompts_(std::move(prompts)),
      adapter_(std::make_shared<const EngineAdapter>(std::move(adapter), 1)),
      engine_(backend, decoder, settings_.compute, settings_.limits) {
  engine_.report_sampling_logprobs(settings_.sampling.temperature);
}

std::int64_t CompletionSampler::advance(int steps) {
  for (int step = 0; step < steps; ++step) {
    // A prompt starts only when there is room in the batch, so that its blocks are still cached
    // when its other completions get their turn.
    while (first_completions_.size() < prompts_.size() &&
           std::ssize(completions_) - finished_ < settings_.limits.batch.batch_sequences) {
      const size_t prompt = first_completions_.size();
      first_completions_.push_back(completions_.size());
      completions_.resize(completions_.size() + prompts_[prompt].seeds.size());
      submit({prompt, 0});
    }
    if (!engine_.busy()) break;
    for (const Event& event : engine_.step()) record(event);
  }
  return finished_;
}

void CompletionSampler::submit(Place place) {
  const SamplerPrompt& prompt = prompts_[place.prompt];
  Request request{.prompt = prompt.ids,
                  .max_tokens = settings_.max_tokens,
                  .sampling = settings_.sampling,
                  .end_ids = settings_.end_ids,
                  .adapter = adapter_};
  request.sampling.seed = prompt.seeds[place.seed];
  places_.emplace(engine_.submit(std::move(request)), place);
}

void CompletionSampler::record(const Event& event) {
  const Place place = places_.at(event.request);
  SampledCompletion& completion = completions_[first_completions_[place.prompt] + place.seed];
  if (completion.ids.empty()) cached_tokens_ += event.cached_tokens;
  if (completion.ids.empty() && place.seed == 0) {
    for (size_t seed = 1; seed < prompts_[place.prompt].seeds.size(); ++seed)
      submit({place.prompt, seed});
  }
  if (event.token != kNoToken) {
    completion.ids.push_back(event.token);
    completion.logprobs.push_back(event.sampling_logprob);
  }
  completion.finish = event.finish;
  if (event.finish == Finish::none) return;
  places_.erase(event.request);
  ++finished_;
}

}  // namespace kbit
