#pragma once

#include <cstdint>

#include "kbit/checkpoint.h"
#include "model/loading/kv_cache_sizer.h"
#include "model/loading/plan.h"
#include "nn/decoder_cache.h"

namespace kbit {

/// The memory that a server on a CPU always has for its requests, beside the part of `cache_room`
/// that the KV cache leaves unused.
inline constexpr std::uint64_t kMinRequestBytes = 32'000'000;

/// How a memory budget is spent, decided before anything is loaded.
struct MemoryPlan {
  /// For the context that was asked for.
  MemoryEstimate estimate;
  /// At least enough for one sequence of `estimate.fitting_context`.
  CacheSize cache;
  /// What the budget leaves for the KV cache and the recurrent states.
  std::uint64_t cache_room = 0;
};

/// The memory that does not depend on the tokens: on a CPU the code, libraries and tokenizer, and
/// on a GPU the buffers for streamed and dequantized weights.
std::uint64_t program_bytes(const LoadPlan& plan, const Backend& backend);
/// The bytes that a module keeps resident on `backend`.
std::uint64_t resident_bytes(const LoadPlan& plan, const ModulePlan& module,
                             const Backend& backend);
/// The bytes that inference reads, wherever they are. Of an absorbed module it reads only the
/// heads.
std::uint64_t inference_bytes(const LoadPlan& plan, const ModulePlan& module,
                              const Backend& backend);
/// Whether the back end holds an unquantized matrix in 8 bits, as `format.may_quantize` allows.
bool is_held_as_int8(const MatrixFormat& format, const Backend& backend);

/// The most tokens in one forward pass.
int batch_tokens(const LoadOptions& options, const Backend& backend);
/// As `batch_tokens`, but the default shrinks until its activations take little of the budget.
int affordable_batch_tokens(const DecoderSpec& spec, const LoadOptions& options,
                            const Backend& backend);
CacheFormat cache_format(const LoadPlan& plan, const LoadOptions& options);
KvCacheSizer cache_sizer(const LoadPlan& plan, const Backend& backend, const LoadOptions& options);

MemoryPlan plan_memory(const LoadPlan& plan, const Backend& backend, const LoadOptions& options,
                       const Choice<std::uint64_t>& budget);
/// The host's part of a run on a GPU. It is empty on a CPU.
HostMemory plan_host_memory(const LoadPlan& plan, const Backend& backend,
                            const LoadOptions& options, const Choice<std::uint64_t>& budget);

/// Applies `kv_cache_memory_bytes`, if it is set, which may shorten the context.
void resize_cache(MemoryPlan& memory, const KvCacheSizer& sizer, const LoadOptions& options);

/// The memory that loading needs for a moment: a band of source rows, and the largest module in
/// bitsandbytes' layout before it is repacked.
std::uint64_t staging_bytes(const LoadPlan& plan);
/// The activations of one forward pass in inference.
std::uint64_t pass_bytes(const DecoderSpec& spec, std::uint64_t tokens, std::uint64_t sequences);

}  // namespace kbit
