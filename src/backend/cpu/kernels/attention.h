// Paged attention for the query heads of one KV head, over one segment of 128 positions:
//
//   s = softcap(q · k) + slope · (key position - query position)     q is already scaled
//   m = max s,   e = exp(s - m),   partial result = (Σ e · v, m, Σ e)
//
// `merge` combines the segments' partial results in order by the online softmax (Milakov and
// Gimelshein, 2018), as FlashAttention does. One KV head's part of a KV block is:
//
//   keys    [padded_dim][32 tokens]    transposed, so that a vector's lanes are tokens
//   values  [32 tokens][padded_dim]
//   scales  [32 keys][32 values]       floats, only in an int8 KV cache
//
// A compressed KV cache (MLA) holds each key once, and its first part is also the value:
//
//   keys    [32 tokens][first part, second part]    each part padded by itself
//   scales  [32 first parts][32 second parts]       floats, only in an int8 KV cache
//
// Segments lie at fixed positions, a score sums over the head in order, an output sums over the
// keys in order, and a masked key adds exactly zero. So no bit depends on tiling, chunking or the
// batch.
#pragma once

#include <type_traits>

#include "backend/attention.h"
#include "backend/cpu/kernels/vector_math.h"

namespace kbit::cpu {

template <class V>
struct Attention {
  using F = typename V::F;
  using M = Math<V>;
  static constexpr int kLanes = V::kLanes;
  static constexpr int kKeys = kSegmentBlocks * kKvBlockTokens;
  static constexpr int kMaxRows = 6;

  static void store_kv(const float* key, const float* value, int head_dim, int padded_dim,
                       DType dtype, std::byte* kv_block, int slot) {
    if (dtype == DType::int8) {
      store_rounded(key, value, head_dim, padded_dim, reinterpret_cast<std::int8_t*>(kv_block),
                    slot);
    } else if (dtype == DType::float16) {
      store_as(key, value, head_dim, padded_dim, reinterpret_cast<Float16*>(kv_block), slot);
    } else {
      store_as(key, value, head_dim, padded_dim, reinterpret_cast<float*>(kv_block), slot);
    }
  }

  static void store_compressed(const float* part, int count, int column, int padded_dim,
                               DType dtype, std::byte* kv_block, int slot) {
    const std::int64_t first = std::int64_t{slot} * padded_dim + column;
    const auto store = [&]<class Element>(Element* keys) {
      for (int i = 0; i < count; i += kLanes)
        V::store(keys + first + i, load_finite<Element>(part + i, count - i));
    };
    if (dtype == DType::float16) return store(reinterpret_cast<Float16*>(kv_block));
    if (dtype == DType::float32) return store(reinterpret_cast<float*>(kv_block));
    auto* codes = reinterpret_cast<std::int8_t*>(kv_block);
    auto* scales = reinterpret_cast<float*>(codes + kKvBlockTokens * padded_dim);
    scales[(column == 0 ? 0 : kKvBlockTokens) + slot] = round_head(
        part, count, [&](int i, const auto& lanes) { V::store_bytes(codes + first + i, lanes); });
  }

  static void attend(const Segment& segment) {
    for (int row = 0; row < segment.rows; row += kMaxRows) {
      with_count<kMaxRows>(segment.rows - row, [&]<int R>(Count<R>) {
        if (segment.dtype == DType::int8) return tile<std::int8_t, R>(segment, row);
        segment.dtype == DType::float16 ? tile<Float16, R>(segment, row)
                                        : tile<float, R>(segment, row);
      });
    }
  }

  static void merge(float* running, const float* next, int rows, int value_dim) {
    const int stride = value_dim + kHeadUnit;
    for (int row = 0; row < rows; ++row, running += stride, next += stride) {
      const F old_top = V::splat(running[value_dim]);
      const F new_top = V::splat(next[value_dim]);
      const F top = V::max(old_top, new_top);
      const F keep = M::exp(old_top - top);
      const F take = M::exp(new_top - top);
      // One vector past the head holds the totals.
      for (int i = 0; i <= value_dim; i += kLanes) {
        V::store(running + i, V::fma(V::load(next + i), take, V::load(running + i) * keep));
      }
      running[value_dim] = V::first(top);
    }
  }

 private:
  /// An infinite value times a probability of zero would spoil even queries that mask it.
  template <class Element>
  KBIT_INLINE static F load_finite(const float* x, int count) {
    const float most = std::is_same_v<Element, Float16> ? 65504 : __FLT_MAX__;
    return V::min(V::splat(most), V::max(V::splat(-most), M::load_some(x, count)));
  }

  template <class Element>
  static void store_as(const float* key, const float* value, int head_dim, int padded_dim,
                       Element* kv_block, int slot) {
    Element* values = kv_block + std::int64_t{kKvBlockTokens + slot} * padded_dim;
    for (int i = 0; i < head_dim; i += kLanes) {
      Element lanes[kLanes];
      V::store(lanes, load_finite<Element>(key + i, head_dim - i));
      for (int j = 0; j < kLanes; ++j) kv_block[(i + j) * kKvBlockTokens + slot] = lanes[j];
      V::store(values + i, load_finite<Element>(value + i, head_dim - i));
    }
  }

  /// Quantizes a head to int8: calls `put(i, codes)` for each vector, and returns the scale, which
  /// is finite.
  template <class Put>
  static float round_head(const float* x, int head_dim, const Put& put) {
    F top = V::splat(0);
    for (int i = 0; i < head_dim; i += kLanes)
      top = V::max(V::abs(M::load_some(x + i, head_dim - i)), top);
    const float largest = M::lesser(V::first(M::max_across(top)), __FLT_MAX__);
    const F inverse = V::splat(largest > 1e-30F ? 127 / largest : 0);
    for (int i = 0; i < head_dim; i += kLanes)
      put(i, V::round(M::load_some(x + i, head_dim - i) * inverse));
    return largest / 127;
  }

  static void store_rounded(const float* key, const float* value, int head_dim, int padded_dim,
                            std::int8_t* kv_block, int slot) {
    auto* scales = reinterpret_cast<float*>(kv_block + 2 * kKvBlockTokens * padded_dim);
    scales[slot] = round_head(key, head_dim, [&](int i, const auto& codes) {
      std::int8_t lanes[kLanes];
      V::store_bytes(lanes, codes);
      for (int j = 0; j < kLanes; ++j) kv_block[(i + j) * kKvBlockTokens + slot] = lanes[j];
    });
    scales[kKvBlockTokens + slot] = round_head(value, head_dim, [&](int i, const auto& codes) {
      V::store_bytes(kv_block + (kKvBlockTokens + slot) * padded_dim + i, codes);
    });
  }

  /// The first of a key's two scales in an int8 KV cache. The second is kKvBlockTokens further on.
  static const float* scale_of(const Segment& segment, int key) {
    const int rows = (segment.is_compressed ? 1 : 2) * kKvBlockTokens;
    const std::byte* scales = segment.kv_blocks[key / kKvBlockTokens] + rows * segment.padded_dim;
    return reinterpret_cast<const float*>(scales) + key % kKvBlockTokens;
  }

  /// Multiplies a row's scores by an int8 KV cache's scales, from number `first` of each KV
  /// block's.
  static void apply_scales(const Segment& segment, int first, float* scores, int begin, int keys) {
    for (int j = begin; j < keys; j += kLanes)
      V::store(scores + j, V::load(scores + j) * V::load(scale_of(segment, j) + first));
  }

  /// sums[r][c] += Σ over `count` steps i of a[r * a_stride + i] * (vector c of row i of b). A row
  /// of `b` jumps by `gap` after its first KV block. It prefetches `ahead` elements further on,
  /// since KV blocks are too short for the hardware prefetcher.
  template <int R, int C, class Element>
  KBIT_INLINE static void outer_products(const float* a, std::int64_t a_stride, const Element* b,
                                         std::int64_t b_stride, std::int64_t gap,
                                         std::int64_t ahead, int count, F (&sums)[R][C]) {
    for (int i = 0; i < count; ++i, b += b_stride) {
      F vectors[C];
      KBIT_UNROLL
      for (int c = 0; c < C; ++c) {
        const Element* at = b + c * kLanes + (c * kLanes >= kKvBlockTokens ? gap : 0);
        vectors[c] = V::load(at);
        if (c * kLanes * sizeof(Element) % 64 == 0) __builtin_prefetch(at + ahead);
      }
      KBIT_UNROLL
      for (int r = 0; r < R; ++r) {
        const F factor = V::splat(a[r * a_stride + i]);
        KBIT_UNROLL
        for (int c = 0; c < C; ++c) sums[r][c] = V::fma(factor, vectors[c], sums[r][c]);
      }
    }
  }

  /// Writes [R][C vectors] of sums, which start at zero and are filled by `fill`.
  template <int R, int C, class Fill>
  KBIT_INLINE static void accumulate(float* out, std::int64_t stride, const Fill& fill) {
    F sums[R][C];
    KBIT_UNROLL
    for (int i = 0; i < R * C; ++i) sums[i / C][i % C] = V::splat(0);
    fill(sums);
    KBIT_UNROLL
    for (int i = 0; i < R * C; ++i) {
      V::store(out + i / C * stride + i % C * kLanes, sums[i / C][i % C]);
    }
  }

  /// Writes the scores of R queries with kLanes keys of a compressed KV cache, from `first` on. A
  /// vector's lanes are elements of one key here, so each score ends in a sum over the lanes.
  template <class Element, int R>
  [[gnu::noinline]] static void score_compressed(const Segment& segment, const float* queries,
                                                 int first, float (&scores)[R][kKeys]) {
    constexpr int kTileKeys = kLanes == 16 || R <= 2 ? 4 : 2;
    const std::int64_t dim = segment.padded_dim;
    const Element* keys =
        reinterpret_cast<const Element*>(segment.kv_blocks[first / kKvBlockTokens]) +
        first % kKvBlockTokens * dim;
    F products[R][kLanes];
    for (int key = 0; key < kLanes; key += kTileKeys, keys += kTileKeys * dim) {
      F sums[R][kTileKeys];
      KBIT_UNROLL
      for (int i = 0; i < R * kTileKeys; ++i) sums[i / kTileKeys][i % kTileKeys] = V::splat(0);
      for (int i = 0; i < dim; i += kLanes) {
        F vectors[kTileKeys];
        KBIT_UNROLL
        for (int c = 0; c < kTileKeys; ++c) {
          vectors[c] = V::load(keys + c * dim + i);
          if constexpr (std::is_same_v<Element, std::int8_t>) {
            const int part = i < segment.value_dim ? 0 : kKvBlockTokens;
            vectors[c] = vectors[c] * V::splat(scale_of(segment, first)[part + key + c]);
          }
        }
        KBIT_UNROLL
        for (int r = 0; r < R; ++r) {
          const F query = V::load(queries + r * dim + i);
          KBIT_UNROLL
          for (int c = 0; c < kTileKeys; ++c) sums[r][c] = V::fma(query, vectors[c], sums[r][c]);
        }
      }
      KBIT_UNROLL
      for (int i = 0; i < R * kTileKeys; ++i)
        products[i / kTileKeys][key + i % kTileKeys] = sums[i / kTileKeys][i % kTileKeys];
    }
    for (int r = 0; r < R; ++r) V::store(&scores[r][first], M::sum_of_each(products[r]));
  }

  /// The range of the segment's keys that a row attends to.
  static int first_key(const Segment& segment, int row) {
    const int past = segment.places[row].position + 1 - segment.window;
    return past > 0 ? past : 0;
  }
  static int end_key(const Segment& segment, int row) {
    return M::lesser(kKeys, segment.places[row].position + 1);
  }

  /// Applies the softcap, ALiBi and the mask to a row's scores from `begin` to `keys`, and returns
  /// the largest.
  static F adjust(const Segment& segment, int row, float* scores, int begin, int keys) {
    const int end = (keys + kLanes - 1) / kLanes * kLanes;
    const Query query = segment.places[row];
    if (segment.softcap != 0) {
      for (int j = begin; j < end; j += kLanes)
        V::store(scores + j, M::apply_softcap(V::load(scores + j), segment.softcap));
    }
    if (query.slope != 0) {
      for (int j = begin; j < end; j += kLanes) {
        const F offset = M::lane_numbers() + V::splat(static_cast<float>(j - query.position));
        V::store(scores + j, V::fma(offset, V::splat(query.slope), V::load(scores + j)));
      }
    }
    for (int j = begin; j < first_key(segment, row); ++j) scores[j] = -kInfinity;
    for (int j = end_key(segment, row); j < end; ++j) scores[j] = -kInfinity;
    F top = V::splat(-kInfinity);
    for (int j = begin; j < end; j += kLanes) top = V::max(top, V::load(scores + j));
    return M::max_across(top);
  }

  /// Turns scores into exp(score - top), and writes `top` and their sum to `totals`.
  KBIT_INLINE static void exponentiate(float* scores, int begin, int keys, const F& top,
                                       float* totals) {
    F sum = V::splat(0);
    for (int j = begin; j < keys; j += kLanes) {
      const F weight = M::exp(V::load(scores + j) - top);
      V::store(scores + j, weight);
      sum = sum + weight;
    }
    V::store(totals, M::sum_across(sum));
    totals[0] = V::first(top);
  }

  template <class Element, int R>
  [[gnu::noinline]] static void tile(const Segment& segment, int first_row) {
    // A tile's width in vectors. Instruction sets with sixteen lanes have 32 registers.
    constexpr int kWide = kLanes == 16 || R <= 2 ? 4 : 2;
    const int dim = segment.padded_dim;
    const int begin = first_key(segment, first_row) / kKvBlockTokens * kKvBlockTokens;
    const int keys = end_key(segment, first_row + R - 1);
    const int value_dim = segment.value_dim;
    const int first_value = segment.is_compressed ? 0 : kKvBlockTokens;
    const std::int64_t stride = value_dim + kHeadUnit;
    const float* queries = segment.queries + std::int64_t{first_row} * dim;
    float* out = segment.partials + first_row * stride;
    const auto block_of = [&](int key) {
      return reinterpret_cast<const Element*>(segment.kv_blocks[key / kKvBlockTokens]);
    };

    alignas(64) float scores[R][kKeys];
    int next = begin;
    const auto score_keys = [&]<int C>(Count<C>) {
      constexpr int kFurther = C * kLanes > kKvBlockTokens ? kKvBlockTokens : 0;
      for (; next + kFurther < keys; next += C * kLanes) {
        accumulate<R, C>(&scores[0][next], kKeys, [&](auto& sums) {
          outer_products(queries, dim, block_of(next) + next % kKvBlockTokens, kKvBlockTokens,
                         block_of(next + kFurther) - block_of(next) - kFurther,
                         kKvBlockTokens * dim, dim, sums);
        });
      }
    };
    if (segment.is_compressed) {
      for (; next < keys; next += kLanes)
        score_compressed<Element, R>(segment, queries, next, scores);
    } else {
      score_keys(Count<kWide>());
      if constexpr (kWide * kLanes > kKvBlockTokens) score_keys(Count<kKvBlockTokens / kLanes>());
    }
    constexpr bool kIsRounded = std::is_same_v<Element, std::int8_t>;
    // Two passes let the rows' dependency chains overlap.
    F tops[R];
    for (int r = 0; r < R; ++r) {
      if (kIsRounded && !segment.is_compressed) apply_scales(segment, 0, scores[r], begin, keys);
      tops[r] = adjust(segment, first_row + r, scores[r], begin, keys);
    }
    for (int r = 0; r < R; ++r) {
      exponentiate(scores[r], begin, keys, tops[r], out + r * stride + value_dim);
      if constexpr (kIsRounded) apply_scales(segment, first_value, scores[r], begin, keys);
    }

    int at = 0;
    const auto weigh_values = [&]<int C>(Count<C>) {
      for (; at + C * kLanes <= value_dim; at += C * kLanes) {
        accumulate<R, C>(out + at, stride, [&](auto& sums) {
          for (int key = begin; key < keys; key += kKvBlockTokens) {
            const Element* values = block_of(key) + first_value * dim;
            const auto* next_keys =
                reinterpret_cast<const Element*>(segment.next_kv_blocks[key / kKvBlockTokens]);
            outer_products(&scores[0][key], kKeys, values + at, dim, 0, next_keys - values,
                           M::lesser(kKvBlockTokens, keys - key), sums);
          }
        });
      }
    };
    weigh_values(Count<kWide>());
    weigh_values(Count<kHeadUnit / kLanes>());
  }
};

}  // namespace kbit::cpu
