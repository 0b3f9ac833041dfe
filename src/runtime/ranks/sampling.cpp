#include "runtime/ranks/sampling.h"

#include <utility>

#include "base/progress.h"
#include "runtime/ranks/driver.h"

namespace kbit::ranks {
namespace {

/// The replicas report after this many forward passes, which is when an interrupt takes effect.
constexpr int kSamplingRoundSteps = 8;

/// Cuts the `total` completions of all prompts, in order, into a part for each replica.
std::vector<std::vector<SamplerPrompt>> divide_completions(std::span<const SamplerPrompt> prompts,
                                                           std::int64_t total, int replicas) {
  std::vector<std::vector<SamplerPrompt>> parts(replicas);
  std::int64_t index = 0;
  for (const SamplerPrompt& prompt : prompts) {
    const std::vector<SamplerPrompt>* previous = nullptr;
    for (const std::uint64_t seed : prompt.seeds) {
      std::vector<SamplerPrompt>& part = parts[index++ * replicas / total];
      if (std::exchange(previous, &part) != &part) part.push_back({prompt.ids, {}});
      part.back().seeds.push_back(seed);
    }
  }
  return parts;
}

Message start_command(AdapterId adapter, const SamplerSettings& settings,
                      std::span<const SamplerPrompt> prompts) {
  const EngineLimits& limits = settings.limits;
  Message command =
      Message().put(Command::start_sampling, adapter, settings.compute, limits.context,
                    limits.cache.kv_blocks, limits.cache.state_slots, limits.batch,
                    settings.sampling, settings.max_tokens, settings.end_ids, prompts.size());
  for (const SamplerPrompt& prompt : prompts) command.put(prompt.ids, prompt.seeds);
  return command;
}

/// The replicas other than the driver's. It does nothing if there are none.
class OtherReplicas {
 public:
  explicit OtherReplicas(Decoder& decoder) {
    auto* driver = dynamic_cast<DriverDecoder*>(&decoder);
    if (driver == nullptr) return;
    transport_ = &driver->transport();
    width_ = driver->ranks_in_replica();
    count_ = transport_->size() / width_ - 1;
  }

  int count() const { return count_; }

  /// Sends `command(replica)` to each replica from 1, runs `own_work`, and returns their replies.
  template <class MakeCommand, class Work>
  std::vector<Message> ask(const MakeCommand& command, const Work& own_work) const {
    std::vector<Message> replies;
    if (count_ == 0) {
      own_work();
      return replies;
    }
    in_lockstep(*transport_, [&] {
      for (int replica = 1; replica <= count_; ++replica) {
        Message message = command(replica);
        transport_->send(message, replica * width_, (replica + 1) * width_);
      }
      own_work();
      for (int replica = 1; replica <= count_; ++replica)
        replies.push_back(transport_->receive(replica * width_));
    });
    return replies;
  }

 private:
  Transport* transport_ = nullptr;
  int width_ = 1;
  int count_ = 0;
};

}  // namespace

std::vector<SampledCompletion> sample_completions(Backend& backend, Decoder& decoder,
                                                  const std::shared_ptr<const Adapter>& adapter,
                                                  const SamplerSettings& settings,
                                                  std::span<const SamplerPrompt> prompts) {
  std::int64_t total = 0;
  for (const SamplerPrompt& prompt : prompts) total += std::ssize(prompt.seeds);
  const OtherReplicas others(decoder);
  const auto parts = divide_completions(prompts, total, 1 + others.count());

  backend.release_unused_memory();
  CompletionSampler own(backend, decoder, adapter, settings, parts[0]);
  others.ask([&](int replica) { return start_command(adapter.get(), settings, parts[replica]); },
             [] {});
  Progress progress("sampling", total, Progress::Unit::items);
  for (std::int64_t finished = 0; finished < total; progress.set(finished)) {
    for (Message& reply : others.ask([](int) { return Message().put(Command::continue_sampling); },
                                     [&] { finished = own.advance(kSamplingRoundSteps); }))
      finished += reply.take<std::int64_t>();
  }

  std::vector<SampledCompletion> completions = std::move(own.completions());
  for (Message& reply :
       others.ask([](int) { return Message().put(Command::end_sampling); }, [] {})) {
    for (auto count = reply.take<size_t>(); count > 0; --count) {
      completions.push_back({reply.take<std::vector<TokenId>>(), reply.take<std::vector<float>>(),
                             reply.take<Finish>()});
    }
  }
  return completions;
}

std::unique_ptr<CompletionSampler> start_sampling(Message& command, Backend& backend,
                                                  Decoder& decoder,
                                                  std::shared_ptr<const Adapter> adapter) {
  SamplerSettings settings{command.take<Compute>(),
                           {command.take<int>(),
                            {command.take<std::vector<int>>(), command.take<int>()},
                            command.take<SchedulerLimits>()},
                           command.take<SamplingParams>(),
                           command.take<int>(),
                           command.take<std::vector<TokenId>>()};
  std::vector<SamplerPrompt> prompts(command.take<size_t>());
  for (SamplerPrompt& prompt : prompts)
    prompt = {command.take<std::vector<TokenId>>(), command.take<std::vector<std::uint64_t>>()};
  backend.release_unused_memory();
  return std::make_unique<CompletionSampler>(backend, decoder, std::move(adapter),
                                             std::move(settings), std::move(prompts));
}

Message continue_sampling(CompletionSampler& sampler) {
  return Message().put(sampler.advance(kSamplingRoundSteps));
}

Message end_sampling(CompletionSampler& sampler) {
  Message reply = Message().put(sampler.completions().size());
  for (const SampledCompletion& completion : sampler.completions())
    reply.put(completion.ids, completion.logprobs, completion.finish);
  return reply;
}

}  // namespace kbit::ranks
