// The arguments of the attention kernels: those on tensor cores in attention.cu and
// attention_backward.cu, and those in float32 in float32_attention.cu.
//
//   y = softmax(softcap(scale · q · Kᵀ) - slope · distance) · V     causal, with an optional window
//   KV cache: [KV block][KV head][32 keys, then 32 values][padded_dim]
//
// A head's sink adds exp(sink) to the softmax's denominator. A compressed KV cache has no values,
// and the first columns of its keys serve as those.
//
// A slot is one query head of one token. The slots that read a KV head are numbered token by token
// within their sequence, so that grouped query heads fill the tensor cores' rows even in decode.
#pragma once

#include "backend/attention.h"
#include "backend/cuda/kernels/norm_rope.h"

namespace kbit::cuda {

/// The slots, or the keys, that a block of the tensor-core kernels owns.
inline constexpr int kOwnedRows = 64;
inline constexpr int kMaxSplits = kWarpLanes;

/// The most columns of a head that a warp can sum in its registers. The forward kernels and the
/// float32 kernels take a block for every so many columns.
inline constexpr int kSumWidth = 256;
/// The variant of the tensor-core kernels for heads wider than kSumWidth. It takes dot products in
/// slices of kSliceWidth columns, because whole heads would not fit in shared memory.
inline constexpr int kSlicedHeads = 0;
inline constexpr int kSliceWidth = 128;

/// The tensor-core kernels are compiled for these head sizes, which number their variants.
constexpr int tile_width(int head_dim) {
  if (head_dim <= 64) return 64;
  if (head_dim <= 128) return 128;
  return head_dim <= kSumWidth ? kSumWidth : kSlicedHeads;
}
/// The backward kernels take a block for every so many columns of a head's gradient.
inline constexpr int kGradientWidth = kSliceWidth;

/// Sequence s owns the blocks from `first_row * per_token / kOwnedRows + s` on, so a grid can be
/// sized without knowing the sequences' lengths. Spare blocks do nothing.
constexpr std::int64_t blocks_for(std::int64_t tokens, int per_token, std::int64_t sequences) {
  return tokens * per_token / kOwnedRows + sequences;
}

struct AttentionTask {
  AttentionShape shape;
  int tokens;
  const std::int32_t* positions;
  const SequenceRows* sequences;
  int sequence_count;
  // The softmax scale, the softcap (0 for none), ALiBi's slopes (or null), the sliding window (0
  // for none) and the sinks (or null).
  float scale;
  float softcap;
  const float* slopes;
  int window;
  const float* sinks;
  /// As in BatchLayout, or null.
  const std::int32_t* unused_queries;

  /// The tensor-core kernels skip a sequence's blocks of slots before this one.
  constexpr int first_used_slot(const SequenceRows& sequence) const {
    if (unused_queries == nullptr) return 0;
    return unused_queries[sequence.first_row] * group() / kOwnedRows * kOwnedRows;
  }
  constexpr int group() const { return shape.heads / shape.kv_heads; }
  constexpr int padded_dim() const { return (shape.head_dim + kVecSize - 1) / kVecSize * kVecSize; }
  constexpr int first_seen_from(int position) const {
    return window != 0 && position >= window ? position + 1 - window : 0;
  }
};

/// The KV cache's rows are padded heads. For each KV head, a KV block has its keys and then its
/// values. `x` starts with the keys for StoreKv, and otherwise with the queries.
struct CachedTask : AttentionTask {
  Rows x;
  Rows cache;
  const std::int32_t* block_table;

  /// How many rows of the KV cache lie between a key and its value.
  constexpr int value_offset() const { return shape.is_compressed() ? 0 : kKvBlockTokens; }
  /// The heads that each token stores, keys and values together.
  constexpr int stored_heads() const { return (shape.is_compressed() ? 1 : 2) * shape.kv_heads; }
  constexpr std::int64_t key_row(const SequenceRows& sequence, int kv_head, int position) const {
    const std::int64_t kv_block = block_table[sequence.table_start + position / kKvBlockTokens];
    return (kv_block * shape.kv_heads + kv_head) * (kKvBlockTokens + value_offset()) +
           position % kKvBlockTokens;
  }
};

/// Grid: a thread for every eight values of each padded key and value.
struct StoreKv : CachedTask {};

/// Rotates the queries of `x` in place, and its keys on their way to the KV cache. Grid: a thread
/// for every two values of each padded head.
struct RopeAndStoreKv : CachedTask {
  RopeAngles angles;
};

/// Grid: blocks_for the slots, by KV heads times parts of kSumWidth, by splits. A split takes a
/// range of the keys. With more than one, `y` has a row for each split of each head of each token,
/// and `lses` has that split's log-sum-exp in base 2. For kSlicedHeads, `x` is padded float16.
struct PagedAttention : CachedTask {
  Rows y;
  float* lses;
};

/// Grid: a block for each row of `y`, which is one head of one token.
struct MergeSplits {
  Rows parts;
  const float* lses;
  int splits;
  Rows y;
  int cols;
};

/// Grid: a warp for each head of each token, by parts of kSumWidth.
struct Float32Attention : CachedTask {
  Rows y;
};

/// What the dQ kernel passes to the dK and dV kernel for each slot.
struct alignas(8) SlotSummary {
  /// The log-sum-exp of its scores, in base 2.
  float lse;
  /// Σ p · dp over its softmax probabilities p.
  float mean;
};

/// `qkv`, `dy` and `dx` have a row for each head of each token. For the tensor cores, the first two
/// are padded bfloat16.
struct BackwardTask : AttentionTask {
  Rows qkv;
  Rows dy;
  Rows dx;
  SlotSummary* summaries;

  constexpr std::int64_t query_row(std::int64_t token, int head) const {
    return token * (shape.heads + 2 * shape.kv_heads) + head;
  }
  constexpr std::int64_t key_row(std::int64_t token, int kv_head) const {
    return query_row(token, shape.heads + kv_head);
  }
  constexpr std::int64_t dy_row(std::int64_t token, int head) const {
    return token * shape.heads + head;
  }
  constexpr SlotSummary* summaries_of(const SequenceRows& sequence, int kv_head) const {
    return summaries + (std::int64_t{kv_head} * tokens + sequence.first_row) * group();
  }
};

/// Grids: blocks_for the slots or the keys times KV heads, by parts of kGradientWidth.
struct QueryGradients : BackwardTask {};
struct KeyGradients : BackwardTask {};

/// Grids: a warp for each query head, or each KV head, of each token, by parts of kSumWidth.
struct Float32QueryGradients : BackwardTask {};
struct Float32KeyGradients : BackwardTask {};

}  // namespace kbit::cuda
