#include "model/memory_plan.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/strings.h"
#include "nn/batch.h"

namespace kbit {
namespace {

/// The program, the bands in flight while loading, and the intermediate results of a forward pass.
double working_bytes(const DecoderSpec& spec, int batch_tokens, int batch_sequences) {
  constexpr double kProgram = 48e6;
  std::int64_t widest = 0;
  for (const LayerSpec& layer : spec.layers) {
    widest = std::max({widest, layer.attention.shape.qkv_width(), std::int64_t{layer.mlp.width}});
  }
  const double floats = 3.0 * batch_tokens * static_cast<double>(widest + spec.hidden_size) +
                        static_cast<double>(batch_sequences) * spec.vocab_size;
  return kProgram + floats * sizeof(float);
}

void require_positive(std::string_view option, int value) {
  if (value < 1) throw error("{} is {}", option, value).cure("set it to 1 or more");
}

}  // namespace

std::uint64_t resident_bytes(const LoadPlan& plan, const ModulePlan& module,
                             const Backend& backend) {
  const ModuleSpec& spec = module.spec;
  if (plan.stays_mapped(module)) return 0;
  if (spec.kind != ModuleKind::linear) {
    return spec.rows * spec.cols * size_of(dtype_of(module.format.storage));
  }
  return backend.packed_bytes(module.format) + (spec.has_bias ? spec.rows * sizeof(float) : 0);
}

MemoryPlan plan_memory(const LoadPlan& plan, const Backend& backend, const LoadOptions& options,
                       const Choice<std::uint64_t>& budget) {
  const DecoderSpec& spec = plan.spec;
  const bool context_given = options.max_model_len != 0;
  MemoryPlan memory{.context = context_given ? options.max_model_len : spec.max_positions};
  require_positive("--max-model-len", memory.context);
  require_positive("--max-num-batched-tokens", options.max_num_batched_tokens);
  require_positive("--max-num-seqs", options.max_num_seqs);
  if (memory.context > spec.max_positions) {
    throw error("--max-model-len is {}, but the model was made for {} positions", memory.context,
                spec.max_positions)
        .cure("set it to {} or less", spec.max_positions);
  }

  for (const ModulePlan& module : plan.modules) {
    memory.weight_bytes += resident_bytes(plan, module, backend);
  }
  const double working = working_bytes(spec, options.max_num_batched_tokens, options.max_num_seqs);
  const auto page_bytes = static_cast<double>(Cache::page_bytes(backend, spec, plan.compute));
  const double room =
      static_cast<double>(budget.value) - static_cast<double>(memory.weight_bytes) - working;
  const auto fitting = static_cast<std::int64_t>(std::max(0.0, room / page_bytes));
  const std::int64_t needed = divide_up(memory.context, kPageTokens);

  const std::string limit = fmt::format("{} ({})", format_bytes(budget.value), budget.reason);
  if (fitting == 0) {
    throw error("the model needs {} for weights and {} to work in, but the budget is {}",
                format_bytes(memory.weight_bytes),
                format_bytes(static_cast<std::uint64_t>(working + page_bytes)), limit)
        .cure(
            "allow more memory, or choose a smaller model, --quant nf4 or a lower "
            "--max-num-batched-tokens");
  }
  if (fitting < needed && context_given) {
    throw error("a context of {} tokens does not fit the budget of {}", memory.context, limit)
        .cure("set --max-model-len to {} or less", fitting * kPageTokens);
  }
  memory.context = static_cast<int>(std::min<std::int64_t>(memory.context, fitting * kPageTokens));
  // Pages cost nothing until used, but cached prefixes fill them in time: so beyond one sequence,
  // leave most of the room to the rest of the machine.
  constexpr std::int64_t kMostPages = 1 << 20;
  memory.cache_pages = static_cast<int>(
      std::max(std::min(needed, fitting),
               std::min({needed * options.max_num_seqs, fitting / 4, kMostPages})));
  return memory;
}

}  // namespace kbit
