#include "train/online/rollout_memory.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "model/loading/memory_plan.h"

namespace kbit::train {

RolloutMemory plan_rollout_memory(const LoadPlan& model, const Backend& backend,
                                  const RolloutNeeds& needs, std::uint64_t room) {
  // Larger batches than these decode and prefill no faster.
  const bool is_gpu = backend.capabilities().needs_large_batches;
  const int most_sequences = is_gpu ? 256 : 64;
  const int tokens_per_sequence = 8;

  const DecoderSpec spec = model.own_spec();
  for (int sequences = std::min(needs.sequences, most_sequences);; sequences /= 2) {
    const int tokens = tokens_per_sequence * std::max(sequences, kKvBlockTokens);
    // An adapter's own temporaries, and the copy of the logits that gives the log-probabilities,
    // may each take as much again as the base model's pass.
    const std::uint64_t pass = 2 * pass_bytes(spec, tokens, sequences);
    // Each prompt's snapshot of the recurrent states needs a slot too.
    const auto slots = static_cast<int>(sequences + divide_up(sequences, needs.group_size) + 1);
    const KvCacheSizer sizer(backend, spec, model.compute, tokens, slots);
    const auto fill = [&](std::uint64_t bytes) {
      const std::uint64_t slot_room = sizer.block_bytes() > 0 ? bytes / 2 : bytes;
      return EngineLimits{
          needs.context,
          sizer.fill(needs.context, bytes, slot_room, KvCacheSizer::kMaxBlocks, sequences),
          {tokens, sequences}};
    };

    const EngineLimits whole = fill(UINT64_MAX);
    if (const std::uint64_t bytes = pass + sizer.bytes(whole.cache); bytes <= room)
      return {whole, bytes};
    const std::uint64_t least = pass + sizer.bytes(sizer.minimum(needs.context));
    if (least <= room || sequences == 1) {
      const std::uint64_t bytes = std::max(least, room);
      return {fill(bytes - pass), bytes};
    }
  }
}

}  // namespace kbit::train
