// The paged KV cache, and attention divided among threads. kernels/attention.h has the formula and
// the layout.
#include "backend/cpu/cpu_backend.h"

namespace kbit::cpu {
namespace {

constexpr int kSegmentTokens = kSegmentBlocks * kKvBlockTokens;
/// The prefetch distance. A head's rows lie too far apart in a batch for the hardware prefetcher.
constexpr int kTokensAhead = 12;

/// [KV block][KV head][keys, then values]
struct CpuKvCache final : KvCache {
  CpuKvCache(const AttentionShape& shape, DType type, size_t bytes_per_block, int blocks)
      : KvCache(shape),
        dtype(type),
        padded_dim(static_cast<int>(round_up(shape.head_dim, kHeadUnit))),
        head_bytes(bytes_per_block / shape.kv_heads),
        memory(bytes_per_block * blocks, Pages::Size::small) {}

  std::byte* at(std::int64_t kv_block, int head) const {
    return memory.data() + (kv_block * shape().kv_heads + head) * head_bytes;
  }

  DType dtype;
  int padded_dim;
  size_t head_bytes;
  Pages memory;
};

/// Consecutive tokens of one sequence, with the query heads of one KV head. Its queries are
/// numbered token by token.
struct QueryGroup {
  const std::int32_t* block_table;
  int first_row;
  int tokens;
  int first_position;
  int kv_head;
  /// The range of segments that any of its queries attends to.
  int first_segment;
  int end_segment;

  int segments() const { return end_segment - first_segment; }
};

class AttentionPass {
 public:
  AttentionPass(Machine& machine, const Tensor& qkv, const CpuKvCache& cache,
                const BatchLayout& layout, const AttentionParams& params)
      : machine_(machine),
        qkv_(qkv),
        cache_(cache),
        shape_(cache.shape()),
        params_(params),
        window_(params.window != 0 ? params.window : 1 << 30),
        group_size_(shape_.heads / shape_.kv_heads),
        dim_(cache.padded_dim),
        partial_(dim_ + kHeadUnit),
        groups_(qkv.backend(), qkv.rows() * shape_.kv_heads),
        y_(qkv.backend().temporary(DType::float32, qkv.rows(), shape_.query_width())) {
    // A group has enough queries to repay fetching a segment, and a multiple of the kernel's tile.
    const int group_tokens = std::max(1, 48 / group_size_);
    for (const SequenceRows& sequence :
         std::span(layout.sequences.data<SequenceRows>(), layout.sequences.rows())) {
      for (int head = 0; head < shape_.kv_heads; ++head) {
        for (int done = 0; done < sequence.rows; done += group_tokens) {
          const int row = sequence.first_row + done;
          const int tokens = std::min(group_tokens, sequence.rows - done);
          const int position = *layout.positions.data<std::int32_t>(row);
          const QueryGroup group{
              .block_table = layout.block_table.data<std::int32_t>(sequence.table_start),
              .first_row = row,
              .tokens = tokens,
              .first_position = position,
              .kv_head = head,
              .first_segment = std::max(0, position + 1 - window_) / kSegmentTokens,
              .end_segment = (position + tokens - 1) / kSegmentTokens + 1};
          groups_[group_count_++] = group;
          max_queries_ = std::max<std::int64_t>(max_queries_, group.tokens * group_size_);
          max_segments_ = std::max<std::int64_t>(max_segments_, group.segments());
        }
      }
    }
    const std::int64_t threads = machine.pool.size();
    queries_ = {qkv.backend(), threads * max_queries_ * dim_};
    places_ = {qkv.backend(), threads * round_up(max_queries_, 16)};
  }

  Tensor run() {
    // Storing a key touches a cache line for every value of its head.
    machine_.for_each(group_count_, max_queries_ / group_size_ * dim_ * 16,
                      [&](std::int64_t i, int) { store(groups_[i]); });
    const std::int64_t threads = machine_.pool.size();
    const bool is_short_of_work = threads > 1 && group_count_ < 4 * threads;
    if (is_short_of_work && max_segments_ > 1) {
      by_segment();
    } else {
      by_group();
    }
    return y_;
  }

 private:
  void by_group() {
    const std::int64_t size = max_queries_ * partial_;
    const Scratch<float> partials(qkv_.backend(), machine_.pool.size() * 2 * size);
    machine_.pool.run(group_count_, [&](std::int64_t i, int thread) {
      const QueryGroup& group = groups_[i];
      float* running = partials.at(thread * 2 * size);
      gather_queries(group, thread);
      if (i + 1 < group_count_) prefetch_heads(qkv_, groups_[i + 1]);
      attend(group, group.first_segment, thread, running);
      prefetch_heads(y_, group);
      for (int segment = group.first_segment + 1; segment < group.end_segment; ++segment) {
        attend(group, segment, thread, running + size);
        merge(group, segment, running, running + size);
      }
      write_result(group, running);
    });
  }

  // With too few groups for the threads, the segments are divided among them, as in Flash-Decoding.
  void by_segment() {
    const std::int64_t size = max_queries_ * partial_;
    const Scratch<float> partials(qkv_.backend(), group_count_ * max_segments_ * size);
    machine_.pool.run(group_count_ * max_segments_, [&](std::int64_t task, int thread) {
      const QueryGroup& group = groups_[task / max_segments_];
      const int segment = group.first_segment + static_cast<int>(task % max_segments_);
      if (segment >= group.end_segment) return;
      gather_queries(group, thread);
      attend(group, segment, thread, partials.at(task * size));
    });
    machine_.for_each(group_count_, max_segments_ * size, [&](std::int64_t i, int) {
      float* running = partials.at(i * max_segments_ * size);
      for (int step = 1; step < groups_[i].segments(); ++step) {
        merge(groups_[i], groups_[i].first_segment + step, running, running + step * size);
      }
      write_result(groups_[i], running);
    });
  }

  void store(const QueryGroup& group) const {
    for (int t = 0; t < group.tokens; ++t) {
      const int position = group.first_position + t;
      const float* key = qkv_.data<float>(group.first_row + t) + shape_.query_width() +
                         std::int64_t{group.kv_head} * shape_.head_dim;
      if (group.first_row + t + kTokensAhead < qkv_.rows()) {
        const float* later = key + kTokensAhead * qkv_.cols();
        prefetch(later, shape_.head_dim * sizeof(float));
        prefetch(later + shape_.kv_width(), shape_.head_dim * sizeof(float));
      }
      machine_.kernels.store_kv(
          key, key + shape_.kv_width(), shape_.head_dim, cache_.padded_dim, cache_.dtype,
          cache_.at(group.block_table[position / kKvBlockTokens], group.kv_head),
          position % kKvBlockTokens);
    }
  }

  /// The head of query number `query`, in a tensor whose rows start with the query heads.
  float* head_in(const Tensor& tensor, const QueryGroup& group, int query) const {
    const std::int64_t head = group.kv_head * group_size_ + query % group_size_;
    return tensor.data<float>(group.first_row + query / group_size_) + head * shape_.head_dim;
  }

  void prefetch_heads(const Tensor& tensor, const QueryGroup& group) const {
    for (int t = 0; t < group.tokens; ++t)
      prefetch(head_in(tensor, group, t * group_size_),
               sizeof(float) * group_size_ * shape_.head_dim);
  }

  void gather_queries(const QueryGroup& group, int thread) const {
    float* to = queries_.at(thread * max_queries_ * dim_);
    for (int query = 0; query < group.tokens * group_size_; ++query, to += dim_) {
      const float* from = head_in(qkv_, group, query);
      machine_.kernels.scale_add(from, params_.scale, nullptr, shape_.head_dim, to);
      std::fill(to + shape_.head_dim, to + dim_, 0.0F);
    }
  }

  /// The first query that sees any of the segment.
  int first_query(const QueryGroup& group, int segment) const {
    return std::max(0, segment * kSegmentTokens - group.first_position) * group_size_;
  }

  /// The first query whose window starts after the segment.
  int end_query(const QueryGroup& group, int segment) const {
    const int first_past = (segment + 1) * kSegmentTokens + window_ - 1 - group.first_position;
    return std::min(group.tokens, first_past) * group_size_;
  }

  void attend(const QueryGroup& group, int segment, int thread, float* partials) const {
    const int first = first_query(group, segment);
    const int rows = end_query(group, segment) - first;
    const float* slopes = params_.slopes.data<float>();
    Query* places = places_.at(thread * round_up(max_queries_, 16));
    int position = group.first_position + first / group_size_ - segment * kSegmentTokens;
    for (int row = 0; row < rows; row += group_size_, ++position) {
      for (int i = 0; i < group_size_; ++i)
        places[row + i] = {position,
                           slopes != nullptr ? slopes[group.kv_head * group_size_ + i] : 0};
    }
    Segment job{.dtype = cache_.dtype,
                .padded_dim = cache_.padded_dim,
                .queries = queries_.at((thread * max_queries_ + first) * dim_),
                .places = places,
                .rows = rows,
                .partials = partials + first * partial_,
                .softcap = params_.softcap,
                .window = window_};
    const int last_block = std::min(kSegmentBlocks - 1, places[rows - 1].position / kKvBlockTokens);
    const int end_block = (group.first_position + group.tokens - 1) / kKvBlockTokens + 1;
    for (int i = 0; i <= last_block; ++i) {
      const int kv_block = segment * kSegmentBlocks + i;
      const int next = kv_block + kSegmentBlocks < end_block ? kv_block + kSegmentBlocks : kv_block;
      job.kv_blocks[i] = cache_.at(group.block_table[kv_block], group.kv_head);
      job.next_kv_blocks[i] = cache_.at(group.block_table[next], group.kv_head);
    }
    machine_.kernels.attend(job);
  }

  void merge(const QueryGroup& group, int segment, float* running, const float* next) const {
    const int first = first_query(group, segment);
    // For the queries from here on, this segment is their first.
    const int fresh = end_query(group, segment - 1);
    machine_.kernels.merge(running + first * partial_, next + first * partial_, fresh - first,
                           cache_.padded_dim);
    std::copy(next + fresh * partial_, next + end_query(group, segment) * partial_,
              running + fresh * partial_);
  }

  void write_result(const QueryGroup& group, const float* partials) const {
    for (int query = 0; query < group.tokens * group_size_; ++query, partials += partial_) {
      machine_.kernels.scale_add(partials, 1 / partials[dim_ + 1], nullptr, shape_.head_dim,
                                 head_in(y_, group, query));
    }
  }

  Machine& machine_;
  const Tensor& qkv_;
  const CpuKvCache& cache_;
  const AttentionShape shape_;
  const AttentionParams& params_;
  const int window_;
  const int group_size_;
  const std::int64_t dim_;
  const std::int64_t partial_;
  Scratch<QueryGroup> groups_;
  std::int64_t group_count_ = 0;
  std::int64_t max_queries_ = 0;
  std::int64_t max_segments_ = 0;
  Scratch<float> queries_;
  Scratch<Query> places_;
  Tensor y_;
};

}  // namespace

std::uint64_t CpuBackend::kv_block_bytes(const AttentionShape& shape, DType dtype) const {
  const size_t scale_bytes = dtype == DType::int8 ? sizeof(float) : 0;
  const size_t head_bytes = round_up(shape.head_dim, kHeadUnit) * size_of(dtype) + scale_bytes;
  return head_bytes * shape.kv_heads * 2 * kKvBlockTokens;
}

std::unique_ptr<KvCache> CpuBackend::make_kv_cache(const AttentionShape& shape, DType dtype,
                                                   int blocks) {
  return std::make_unique<CpuKvCache>(shape, dtype, kv_block_bytes(shape, dtype), blocks);
}

Tensor CpuBackend::attention(const Tensor& qkv, KvCache& cache, const BatchLayout& layout,
                             const AttentionParams& params) {
  const auto zone = machine_.zone("attention");
  return AttentionPass(machine_, qkv, static_cast<const CpuKvCache&>(cache), layout, params).run();
}

}  // namespace kbit::cpu
