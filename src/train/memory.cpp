#include "train/memory.h"

#include <algorithm>

#include <fmt/core.h>

#include "base/strings.h"
#include "model/loading/memory_plan.h"

namespace kbit::train {

std::uint64_t MemoryNeeds::host_bytes() const {
  // A snapshot has the adapter's values, but not their gradients.
  return data + (rollouts ? rollouts->policy_snapshots * adapter / 2 : 0);
}

TrainingMemory plan_training_memory(const LoadPlan& model, const Backend& backend,
                                    const MemoryNeeds& needs, const Choice<std::uint64_t>& budget) {
  const LoadOptions usual;
  const MemoryEstimate loaded = plan_memory(model, backend, usual, budget).estimate;
  const std::uint64_t data = backend.capabilities().host_memory ? needs.host_bytes() : 0;
  const std::uint64_t program = program_bytes(model, backend) + data + needs.eval_kv_cache;
  const DecoderSpec spec = model.own_spec();
  const MatrixFormat& head = model.modules.back().format;
  const bool has_float_head = !head.is_quantized() && !is_held_as_int8(head, backend);
  const auto plan_for = [&](int tokens, int checkpointed_layers) {
    TrainingMemory memory{
        .program = program,
        .weights = loaded.weights + needs.reward_models,
        .adapter = needs.adapter,
        .optimizer = needs.optimizer,
        .activations = micro_batch_bytes(
            spec, backend, model.compute,
            {tokens, needs.rows, checkpointed_layers, needs.offloads_activations},
            {needs.longest_row, needs.shares_prompts}, needs.shape, has_float_head),
        .budget = budget,
        .pass_tokens = tokens,
        .recomputed_layers = checkpointed_layers};
    if (needs.teacher) {
      // Leaving out the rows that pad a larger head copies the logits.
      const int copies = needs.teacher->spec.vocab_size != spec.vocab_size ? 2 : 1;
      memory.teacher = Teacher::bytes(
          *needs.teacher, backend, tokens, MicroBatchLimits{tokens, needs.rows}.kv_blocks(),
          copies * std::min<std::int64_t>(tokens, Decoder::loss_chunk_rows(spec, backend)));
    }
    const std::uint64_t resident =
        memory.program + memory.weights + memory.adapter + memory.optimizer + memory.teacher;
    if (needs.rollouts) {
      const std::uint64_t room = budget.value - std::min(budget.value, resident);
      memory.rollouts = plan_rollout_memory(model, backend, *needs.rollouts, room).bytes;
    }
    memory.total =
        std::max(loaded.loading + data, resident + std::max(memory.activations, memory.rollouts));
    return memory;
  };

  const int most_layers = needs.checkpointed_layers.value_or(model.spec.layers.size());
  for (int layers = needs.checkpointed_layers.value_or(0); layers <= most_layers; ++layers) {
    if (TrainingMemory whole = plan_for(needs.tokens, layers); whole.fits()) return whole;
  }
  int tokens = needs.longest_row;
  for (int too_many = needs.tokens; too_many - tokens > 1;) {
    const int middle = tokens + (too_many - tokens) / 2;
    (plan_for(middle, most_layers).fits() ? tokens : too_many) = middle;
  }
  return plan_for(tokens, most_layers);
}

std::string describe(const TrainingMemory& memory) {
  std::string activations = format_bytes(memory.activations);
  if (memory.rollouts > 0) activations += " in turn with rollouts " + format_bytes(memory.rollouts);
  const std::string teacher =
      memory.teacher != 0 ? fmt::format("teacher {}, ", format_bytes(memory.teacher)) : "";
  const HostMemory& host = memory.host;
  const std::string on_host =
      host.weights + host.activations == 0
          ? ""
          : fmt::format("; on the host {} of {} ({}): weights {}, activations {}",
                        format_bytes(host.total), format_bytes(host.budget.value),
                        host.budget.reason, format_bytes(host.weights),
                        format_bytes(host.activations));
  return fmt::format(
      "{} of {} ({}): weights {}, adapter {}, optimizer {}, activations {}, {}program and data {}; "
      "micro-batches of up to {} tokens, layers with activation checkpointing: {}{}",
      format_bytes(memory.total), format_bytes(memory.budget.value), memory.budget.reason,
      format_bytes(memory.weights), format_bytes(memory.adapter), format_bytes(memory.optimizer),
      activations, teacher, format_bytes(memory.program), memory.pass_tokens,
      memory.recomputed_layers, on_host);
}

}  // namespace kbit::train
