#include "model/loading/memory_plan.h"

#include <algorithm>
#include <climits>
#include <string>

#include "base/arithmetic.h"
#include "base/message.h"
#include "base/strings.h"
#include "model/loading/absorbed_heads.h"
#include "model/loading/placement.h"
#include "model/loading/sharding.h"

namespace kbit {
namespace {

void require_positive(std::string_view option, int value) {
  if (value < 1) throw error("{} is {}", option, value).cure("set it to 1 or more");
}

std::uint64_t weight_bytes(const LoadPlan& plan, const Backend& backend) {
  std::uint64_t bytes = plan.adapter_bytes;
  for (const ModulePlan& module : plan.modules) bytes += resident_bytes(plan, module, backend);
  return bytes;
}

/// The memory for a server's threads, the trie of its vocabulary, the rows of logits that
/// log-probabilities are taken from, and the minimum for its requests.
std::uint64_t serving_bytes(const LoadPlan& plan, const LoadOptions& options) {
  const std::uint64_t logit_rows = 9 + std::max(0, 32 - options.max_num_seqs);
  return 4'000'000 + (130 + logit_rows * sizeof(float)) * plan.spec.vocab_size + kMinRequestBytes;
}

/// The code, the libraries and the tokenizer.
std::uint64_t host_program_bytes(const LoadPlan& plan) {
  std::uint64_t bytes = 20'000'000 + std::uint64_t{200} * plan.spec.vocab_size;
  // The plan and the checkpoint's index count only where there are thousands of experts. A matrix
  // that is stored quantized has up to six tensors.
  for (const ModulePlan& module : plan.modules) {
    if (module.spec.experts > 0) bytes += module.quantized ? 9'500 : 4'000;
  }
  return bytes;
}

}  // namespace

std::uint64_t staging_bytes(const LoadPlan& plan) {
  std::uint64_t band = 0;
  std::uint64_t quantized = 0;
  for (const ModulePlan& module : plan.modules) {
    if (module.spec.kind != ModuleKind::linear) continue;
    const std::uint64_t weights =
        std::min(WeightSource::kBandWeights, module.spec.rows * module.spec.cols);
    const bool casts = module.weight && module.weight->dtype != module.dtype;
    // A back end that has no kernel for a stored scheme dequantizes it to float32.
    const size_t element = module.quantized && !is_bitsandbytes(module.storage)
                               ? sizeof(float)
                               : size_of(module.dtype);
    band = std::max(band, weights * (element + (casts ? size_of(module.weight->dtype) : 0)));
    if (is_symmetric(module.storage) && !module.keeps_stored_codes()) {
      // The quantizer's result has a byte for each code.
      const std::int64_t groups = module.format.scheme.groups(module.spec.cols);
      quantized = std::max<std::uint64_t>(
          quantized, module.spec.rows * (module.spec.cols + groups * sizeof(float)));
    } else if (!is_bitsandbytes(module.storage)) {
      if (module.quantized) quantized = std::max(quantized, module.quantized->paged_bytes());
    } else {
      quantized = std::max(quantized,
                           quantized_bytes(module.spec, module.storage, module.block_size, false));
    }
  }
  // A shard of an LLM.int8 matrix may be a copy.
  return band + quantized + (plan.ranks > 1 ? quantized / plan.ranks : 0);
}

std::uint64_t pass_bytes(const DecoderSpec& spec, std::uint64_t tokens, std::uint64_t sequences) {
  std::int64_t widest = 0;
  for (const LayerSpec& layer : spec.layers) widest = std::max(widest, layer.cost(spec).widest);
  // Under tensor parallelism, all-gather and all-reduce need buffers of their own.
  const std::int64_t copies = spec.head.vocab_shards.empty() ? 1 : 3;
  return (tokens * (2 * widest + (2 + copies) * spec.hidden_size + spec.side_width()) +
          copies * sequences * spec.head_outputs()) *
         sizeof(float);
}

std::uint64_t program_bytes(const LoadPlan& plan, const Backend& backend) {
  if (backend.capabilities().host_memory) return host_program_bytes(plan);
  std::uint64_t scratch = 0;
  for (const ModulePlan& module : plan.modules) {
    if (module.spec.kind == ModuleKind::linear)
      scratch = std::max(scratch, backend.scratch_bytes(module.format));
  }
  return scratch + streaming_bytes(plan, backend);
}

bool is_held_as_int8(const MatrixFormat& format, const Backend& backend) {
  MatrixFormat unrounded = format;
  unrounded.may_quantize = false;
  return format.may_quantize && backend.packed_bytes(format) < backend.packed_bytes(unrounded);
}

std::uint64_t resident_bytes(const LoadPlan& plan, const ModulePlan& module,
                             const Backend& backend) {
  const ModuleSpec& spec = module.spec;
  if (!spec.is_matrix()) return (spec.rows * spec.cols + spec.biases()) * sizeof(float);
  if (spec.kind == ModuleKind::embedding) {
    if (module.quantized) return 0;
    const bool stays =
        module.stays_mapped() && (backend.capabilities().host_memory || spec.stays_on_host);
    return stays ? 0 : spec.rows * spec.cols * size_of(module.dtype);
  }
  std::uint64_t bytes = spec.biases() * sizeof(float);
  for (const Slice& slice : slices_of(plan, module))
    bytes += backend.packed_bytes(slice.format) + absorbed_bytes(spec, slice, backend);
  return bytes;
}

std::uint64_t inference_bytes(const LoadPlan& plan, const ModulePlan& module,
                              const Backend& backend) {
  if (module.format.is_offloaded) return offloaded_bytes(plan, module, backend);
  if (module.spec.absorbed_key_dim == 0) return resident_bytes(plan, module, backend);
  return absorbed_bytes(module.spec, slices_of(plan, module).front(), backend);
}

CacheFormat cache_format(const LoadPlan& plan, const LoadOptions& options) {
  if (options.kv_cache_dtype != "auto" && options.kv_cache_dtype != "int8")
    throw error("--kv-cache-dtype is '{}'", options.kv_cache_dtype).cure("set it to auto or int8");
  return {plan.compute, options.kv_cache_dtype == "int8"};
}

constexpr int kSmallBatchTokens = 512;

int batch_tokens(const LoadOptions& options, const Backend& backend) {
  if (options.max_num_batched_tokens != 0) return options.max_num_batched_tokens;
  return backend.capabilities().needs_large_batches ? 2048 : kSmallBatchTokens;
}

int affordable_batch_tokens(const DecoderSpec& spec, const LoadOptions& options,
                            const Backend& backend) {
  int tokens = batch_tokens(options, backend);
  if (options.max_num_batched_tokens != 0) return tokens;
  const std::uint64_t room = backend.memory_budget(options.max_memory).value / 16;
  while (tokens > kSmallBatchTokens && pass_bytes(spec, tokens, 1) > room) tokens /= 2;
  return tokens;
}

KvCacheSizer cache_sizer(const LoadPlan& plan, const Backend& backend, const LoadOptions& options) {
  // Snapshots fill every slot in time. A server keeps three for each sequence, for its many chats,
  // and other callers keep only a few.
  constexpr int kSpareSlots = 8;
  const int sequences = std::min(options.max_num_seqs, KvCacheSizer::kMaxBlocks);
  return {backend, plan.own_spec(), cache_format(plan, options), batch_tokens(options, backend),
          (options.reserve_for_requests ? 4 : 1) * sequences + kSpareSlots};
}

MemoryPlan plan_memory(const LoadPlan& plan, const Backend& backend, const LoadOptions& options,
                       const Choice<std::uint64_t>& budget) {
  const DecoderSpec spec = plan.own_spec();
  const int context = options.max_model_len != 0 ? options.max_model_len : spec.max_positions;
  require_positive(spell_options("--max-model-len"), context);
  require_positive(spell_options("--max-num-batched-tokens"), batch_tokens(options, backend));
  require_positive(spell_options("--max-num-seqs"), options.max_num_seqs);
  if (context > spec.max_positions) {
    throw error("--max-model-len is {}, but the model was made for {} positions", context,
                spec.max_positions)
        .cure("set it to {} or less", spec.max_positions);
  }

  MemoryEstimate estimate{
      .weights = weight_bytes(plan, backend), .context = context, .budget = budget};
  const KvCacheSizer sizer = cache_sizer(plan, backend, options);
  const std::uint64_t resting = program_bytes(plan, backend) + estimate.weights;
  const bool reserves = options.reserve_for_requests && backend.capabilities().host_memory;
  const std::uint64_t running =
      resting + pass_bytes(spec, batch_tokens(options, backend), options.max_num_seqs) +
      (reserves ? serving_bytes(plan, options) : 0);
  // A prompt that fills the context must be parsed, rendered and tokenized too.
  const std::uint64_t prompt_block_bytes = reserves ? kKvBlockTokens * 1000 : 0;
  const auto prompt_bytes = [&](int tokens) {
    return divide_up(tokens, kKvBlockTokens) * prompt_block_bytes;
  };
  estimate.loading = resting + staging_bytes(plan);
  const CacheSize least = sizer.minimum(context);
  estimate.cache = sizer.bytes(least.kv_blocks);
  estimate.state_slots = least.state_slots;
  estimate.states = least.state_slots * sizer.slot_bytes();
  estimate.total = std::max(estimate.loading, running + sizer.bytes(least) + prompt_bytes(context));
  if (std::max(estimate.loading, running) > budget.value) return {estimate};

  const std::uint64_t room = budget.value - running;
  estimate.fitting_context = sizer.fitting_context(context, room, prompt_block_bytes);
  // On a host, KV blocks and slots cost nothing until used, but cached prefixes fill them in time.
  // So beyond one sequence, most of the room is left to the rest of the machine.
  const bool takes_all = !backend.capabilities().host_memory && options.gpu_memory_utilization;
  const std::uint64_t fitting_blocks =
      room / std::max<std::uint64_t>(1, sizer.block_bytes() + prompt_block_bytes);
  const std::uint64_t kv_room = room - prompt_bytes(estimate.fitting_context);
  const std::uint64_t max_blocks = takes_all ? KvCacheSizer::kMaxBlocks : fitting_blocks / 4;
  const std::uint64_t slot_room = room / (takes_all ? 2 : 4);
  return {
      estimate,
      sizer.fill(estimate.fitting_context, kv_room, slot_room, max_blocks, options.max_num_seqs),
      room};
}

HostMemory plan_host_memory(const LoadPlan& plan, const Backend& backend,
                            const LoadOptions& options, const Choice<std::uint64_t>& budget) {
  if (backend.capabilities().host_memory) return {};
  constexpr std::uint64_t kCudaLibraryBytes = 500'000'000;
  // Larger batches than this are streamed, unless they multiply by LLM.int8 weights.
  constexpr int kMaxCpuTokens = 2048;
  const bool is_int8 = plan.quantization && plan.quantization->storage == Storage::int8;
  const int tokens = std::min(batch_tokens(options, backend), is_int8 ? INT_MAX : kMaxCpuTokens);
  const std::uint64_t running = (plan.placement.is_split() ? pass_bytes(plan.spec, tokens, 0) : 0) +
                                (options.reserve_for_requests ? serving_bytes(plan, options) : 0);
  const std::uint64_t weights = offloaded_bytes(plan, backend);
  return {.weights = weights,
          .total = kCudaLibraryBytes + host_program_bytes(plan) + weights +
                   std::max(staging_bytes(plan), running),
          .budget = budget};
}

void resize_cache(MemoryPlan& memory, const KvCacheSizer& sizer, const LoadOptions& options) {
  const std::uint64_t bytes = options.kv_cache_memory_bytes;
  if (bytes == 0) return;
  if (bytes > memory.cache_room) {
    throw error("--kv-cache-memory-bytes is {}, but the model leaves {} ({})", format_bytes(bytes),
                format_bytes(memory.cache_room), memory.estimate.budget.reason)
        .cure("lower it, or allow more memory");
  }
  const int tokens = sizer.fitting_context(memory.estimate.fitting_context, bytes);
  if (const int needed = std::max(1, options.max_model_len); tokens < needed) {
    const std::string states = sizer.slot_bytes() == 0
                                   ? ""
                                   : format_message(" beside recurrent states of {} each",
                                                    format_bytes(sizer.slot_bytes()));
    throw error("a KV cache of {} holds {} tokens{}, and the context needs {}", format_bytes(bytes),
                tokens, states, needed)
        .cure("set --kv-cache-memory-bytes to {} or more", sizer.bytes(sizer.minimum(needed)));
  }
  memory.cache = sizer.fill(tokens, bytes, sizer.block_bytes() > 0 ? bytes / 2 : bytes);
  if (tokens == memory.estimate.fitting_context) return;
  memory.estimate.fitting_context = tokens;
  memory.estimate.budget = {bytes, spell_options("--kv-cache-memory-bytes")};
}

}  // namespace kbit
