// The paged KV cache, and attention divided among threads. kernels/attention.h has the formula and
// the layout.
#include <cmath>

#include "backend/cpu/cpu_backend.h"

namespace kbit::cpu {
namespace {

constexpr int kSegmentTokens = kSegmentBlocks * kKvBlockTokens;
/// The prefetch distance. A head's rows lie too far apart in a batch for the hardware prefetcher.
constexpr int kTokensAhead = 12;
/// A group has enough queries to repay fetching a segment, and a multiple of the kernel's tile.
constexpr int kGroupQueries = 48;

int padded_head(int dim) {
  return static_cast<int>(round_up(dim, kHeadUnit));
}

int padded_key(const AttentionShape& shape) {
  return padded_head(shape.latent_dim) + padded_head(shape.head_dim - shape.latent_dim);
}

std::span<const SequenceRows> sequences_in(const BatchLayout& layout) {
  return {layout.sequences.data<SequenceRows>(), static_cast<size_t>(layout.sequences.rows())};
}

/// [KV block][KV head][keys, then values]
struct CpuKvCache final : KvCache {
  CpuKvCache(const AttentionShape& shape, DType type, size_t bytes_per_block, int blocks)
      : KvCache(shape),
        dtype(type),
        padded_dim(padded_key(shape)),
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

/// Consecutive rows of a batch that go to one KV block, from `first_slot` on.
struct SlotRun {
  int first_row;
  int tokens;
  int kv_block;
  int first_slot;
};

void store_run(const Kernels& kernels, const Tensor& x, const CpuKvCache& cache, const SlotRun& run,
               int head) {
  const AttentionShape& shape = cache.shape();
  const int latent = shape.latent_dim;
  std::byte* kv_block = cache.at(run.kv_block, head);
  for (int t = 0; t < run.tokens; ++t) {
    const int slot = run.first_slot + t;
    const float* key = x.data<float>(run.first_row + t + 1) - shape.cached_width() +
                       std::int64_t{head} * shape.head_dim;
    if (shape.is_compressed()) {
      kernels.store_compressed(key, latent, 0, cache.padded_dim, cache.dtype, kv_block, slot);
      kernels.store_compressed(key + latent, shape.head_dim - latent, padded_head(latent),
                               cache.padded_dim, cache.dtype, kv_block, slot);
      continue;
    }
    if (run.first_row + t + kTokensAhead < x.rows()) {
      const float* later = key + kTokensAhead * x.cols();
      prefetch(later, shape.head_dim * sizeof(float));
      prefetch(later + shape.kv_width(), shape.head_dim * sizeof(float));
    }
    kernels.store_kv(key, key + shape.kv_width(), shape.head_dim, cache.padded_dim, cache.dtype,
                     kv_block, slot);
  }
}

/// Consecutive tokens of one sequence, with some or all of the query heads of one KV head. Its
/// queries are numbered token by token.
struct QueryGroup {
  const std::int32_t* block_table;
  int first_row;
  int tokens;
  int first_position;
  int kv_head;
  int first_head;
  /// The range of segments that any of its queries attends to.
  int first_segment;
  int end_segment;

  int segments() const { return end_segment - first_segment; }
};

/// The query heads in a group. A KV head's are divided if they are very many, or if they are wide
/// and the threads would otherwise lack work, as in decoding a short context with one KV head.
int heads_per_group(const AttentionShape& shape, const BatchLayout& layout, int window,
                    int threads) {
  constexpr int kLeastWidth = 1024;
  int heads = shape.heads / shape.kv_heads;
  std::int64_t tasks = 0;
  for (const SequenceRows& sequence : sequences_in(layout)) {
    if (sequence.rows == 0) continue;
    const int keys = std::min(window, *layout.positions.data<std::int32_t>(sequence.first_row) + 1);
    tasks += divide_up(sequence.rows, std::max(1, kGroupQueries / heads)) *
             divide_up(keys, kSegmentTokens) * shape.kv_heads;
  }
  for (; heads % 2 == 0; heads /= 2, tasks *= 2) {
    const bool lacks_work = threads > 1 && tasks < std::int64_t{2} * threads;
    if (heads <= kGroupQueries && !(lacks_work && heads / 2 * shape.head_dim >= kLeastWidth)) break;
  }
  return heads;
}

class AttentionPass {
 public:
  AttentionPass(Machine& machine, const Tensor& x, const CpuKvCache& cache,
                const BatchLayout& layout, const AttentionParams& params)
      : machine_(machine),
        x_(x),
        cache_(cache),
        shape_(cache.shape()),
        params_(params),
        window_(params.window != 0 ? params.window : 1 << 30),
        group_size_(heads_per_group(shape_, layout, window_, machine.pool.size())),
        dim_(cache.padded_dim),
        value_dim_(padded_head(shape_.value_dim())),
        partial_(value_dim_ + kHeadUnit),
        groups_(x.backend(), x.rows() * shape_.heads / group_size_),
        y_(x.backend().temporary(DType::float32, x.rows(), shape_.output_width())) {
    const int heads_per_kv_head = shape_.heads / shape_.kv_heads;
    const int group_tokens = std::max(1, kGroupQueries / heads_per_kv_head);
    for (const SequenceRows& sequence : sequences_in(layout)) {
      for (int head = 0; head < shape_.heads; head += group_size_) {
        for (int done = skipped_queries(layout, sequence, 1); done < sequence.rows;
             done += group_tokens) {
          const int row = sequence.first_row + done;
          const int tokens = std::min(group_tokens, sequence.rows - done);
          const int position = *layout.positions.data<std::int32_t>(row);
          const QueryGroup group{
              .block_table = layout.block_table.data<std::int32_t>(sequence.table_start),
              .first_row = row,
              .tokens = tokens,
              .first_position = position,
              .kv_head = head / heads_per_kv_head,
              .first_head = head,
              .first_segment = std::max(0, position + 1 - window_) / kSegmentTokens,
              .end_segment = (position + tokens - 1) / kSegmentTokens + 1};
          groups_[group_count_++] = group;
          max_queries_ = std::max<std::int64_t>(max_queries_, group.tokens * group_size_);
          max_segments_ = std::max<std::int64_t>(max_segments_, group.segments());
        }
      }
    }
    const std::int64_t threads = machine.pool.size();
    queries_ = {x.backend(), threads * max_queries_ * dim_};
    places_ = {x.backend(), threads * round_up(max_queries_, 16)};
  }

  Tensor run() {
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
    const Scratch<float> partials(x_.backend(), machine_.pool.size() * 2 * size);
    machine_.pool.run(group_count_, [&](std::int64_t i, int thread) {
      const QueryGroup& group = groups_[i];
      float* running = partials.at(thread * 2 * size);
      gather_queries(group, thread);
      if (i + 1 < group_count_) prefetch_heads(x_, shape_.head_dim, groups_[i + 1]);
      attend(group, group.first_segment, thread, running);
      prefetch_heads(y_, shape_.value_dim(), group);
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
    const Scratch<float> partials(x_.backend(), group_count_ * max_segments_ * size);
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

  /// The head of query number `query`, in a tensor whose rows start with such heads of `size`.
  float* head_in(const Tensor& tensor, int size, const QueryGroup& group, int query) const {
    const std::int64_t head = group.first_head + query % group_size_;
    return tensor.data<float>(group.first_row + query / group_size_) + head * size;
  }

  void prefetch_heads(const Tensor& tensor, int size, const QueryGroup& group) const {
    for (int t = 0; t < group.tokens; ++t)
      prefetch(head_in(tensor, size, group, t * group_size_), sizeof(float) * group_size_ * size);
  }

  /// Scales the queries, and pads them as the keys are padded.
  void gather_queries(const QueryGroup& group, int thread) const {
    float* to = queries_.at(thread * max_queries_ * dim_);
    const auto append = [&](const float* from, int count) {
      machine_.kernels.scale_add(from, params_.scale, nullptr, count, to);
      std::fill(to + count, to + padded_head(count), 0.0F);
      to += padded_head(count);
    };
    for (int query = 0; query < group.tokens * group_size_; ++query) {
      const float* from = head_in(x_, shape_.head_dim, group, query);
      if (shape_.is_compressed()) append(from, shape_.latent_dim);
      append(from + shape_.latent_dim, shape_.head_dim - shape_.latent_dim);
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
        places[row + i] = {position, slopes != nullptr ? slopes[group.first_head + i] : 0};
    }
    Segment job{.dtype = cache_.dtype,
                .padded_dim = cache_.padded_dim,
                .value_dim = value_dim_,
                .is_compressed = shape_.is_compressed(),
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
                           value_dim_);
    std::copy(next + fresh * partial_, next + end_query(group, segment) * partial_,
              running + fresh * partial_);
  }

  /// The sinks join the softmax here, after all segments have been merged.
  void write_result(const QueryGroup& group, const float* partials) const {
    const float* sinks = params_.sinks.data<float>();
    const int size = shape_.value_dim();
    for (int query = 0; query < group.tokens * group_size_; ++query, partials += partial_) {
      float total = partials[value_dim_ + 1];
      if (sinks != nullptr)
        total += std::exp(sinks[group.first_head + query % group_size_] - partials[value_dim_]);
      machine_.kernels.scale_add(partials, 1 / total, nullptr, size,
                                 head_in(y_, size, group, query));
    }
  }

  Machine& machine_;
  const Tensor& x_;
  const CpuKvCache& cache_;
  const AttentionShape shape_;
  const AttentionParams& params_;
  const int window_;
  const int group_size_;
  const std::int64_t dim_;
  const int value_dim_;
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
  const size_t scale_bytes = dtype == DType::int8 ? 2 * sizeof(float) : 0;
  const size_t elements = (shape.is_compressed() ? 1 : 2) * static_cast<size_t>(padded_key(shape));
  return (elements * size_of(dtype) + scale_bytes) * shape.kv_heads * kKvBlockTokens;
}

std::unique_ptr<KvCache> CpuBackend::make_kv_cache(const AttentionShape& shape, DType dtype,
                                                   int blocks) {
  return std::make_unique<CpuKvCache>(shape, dtype, kv_block_bytes(shape, dtype), blocks);
}

void CpuBackend::store_kv(const Tensor& x, KvCache& cache, const BatchLayout& layout) {
  const auto zone = machine_.zone("attention");
  const auto& store = static_cast<const CpuKvCache&>(cache);
  const Scratch<SlotRun> runs(*this, x.rows());
  std::int64_t count = 0;
  int longest = 0;
  for (const SequenceRows& sequence : sequences_in(layout)) {
    const std::int32_t* block_table = layout.block_table.data<std::int32_t>(sequence.table_start);
    const int end = sequence.first_row + sequence.rows;
    for (int row = sequence.first_row; row < end; row += runs[count++].tokens) {
      const int position = *layout.positions.data<std::int32_t>(row);
      const int slot = position % kKvBlockTokens;
      runs[count] = {row, std::min(kKvBlockTokens - slot, end - row),
                     block_table[position / kKvBlockTokens], slot};
      longest = std::max(longest, runs[count].tokens);
    }
  }
  // Storing a key touches a cache line for every value of its head.
  machine_.for_each(count * cache.shape().kv_heads, std::int64_t{16} * longest * store.padded_dim,
                    [&](std::int64_t i, int) {
                      store_run(machine_.kernels, x, store, runs[i % count],
                                static_cast<int>(i / count));
                    });
}

Tensor CpuBackend::attend(const Tensor& x, const KvCache& cache, const BatchLayout& layout,
                          const AttentionParams& params) {
  const auto zone = machine_.zone("attention");
  return AttentionPass(machine_, x, static_cast<const CpuKvCache&>(cache), layout, params).run();
}

}  // namespace kbit::cpu
