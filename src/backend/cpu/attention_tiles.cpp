#include "backend/cpu/attention_tiles.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

namespace kbit::cpu {

AttentionTiles::AttentionTiles(CpuBackend& backend, bool may_quantize,
                               const AttentionParams& params, std::int64_t dim,
                               std::int64_t longest)
    : backend_(backend),
      kernels_(backend.machine().kernels),
      operands_(kernels_, may_quantize),
      params_(params),
      dim_(dim),
      step_(padded_stride(dim)),
      most_tiles_(divide_up(longest, kTile)),
      window_(params.window != 0 ? params.window : 1 << 30) {}

float* AttentionTiles::allocate(std::int64_t floats) {
  return buffers_.emplace_back(backend_, floats).at();
}

AttentionTiles::KvOperand AttentionTiles::allocate_operand(Side side) {
  // An int16 word holds two columns of a left operand, or two rows of a right one.
  const std::int64_t per_word = operands_.is_int16() ? 2 : 1;
  const bool is_left = side == Side::left;
  const std::int64_t step = round_up(is_left ? divide_up(dim_, per_word) : dim_, kHeadUnit);
  const std::int64_t words = (is_left ? kTile : kTile / per_word) * step;
  const std::int64_t size = words + (is_left ? kTile : step);
  return {side, step, size, words, allocate(most_tiles_ * size)};
}

void AttentionTiles::read_kv(const HeadPlace& keys, const HeadPlace& values, std::int64_t tokens,
                             const KvOperand* keys_to, const KvOperand& values_to) {
  if (keys.first == current_keys_ && tokens == tokens_) return;
  current_keys_ = keys.first;
  tokens_ = tokens;
  // A plain softmax ignores the keys' mean, but quantization errors would grow with it.
  const bool centres = operands_.is_int16() && params_.softcap == 0 && !params_.sinks;
  float* shift = centres ? rows_ + kTile * step_ : nullptr;
  const float factor = -params_.scale / static_cast<float>(tokens);
  for (std::int64_t key = 0; centres && key < tokens; key += kTile) {
    gather(keys, key, rows_);
    for (std::int64_t t = 0; t < count(key); ++t)
      kernels_.scale_add(rows_ + t * step_, factor, key + t > 0 ? shift : nullptr, dim_, shift);
  }
  for (std::int64_t key = 0; key < tokens; key += kTile) {
    gather(keys, key, rows_);
    for (std::int64_t t = 0; t < count(key); ++t)
      kernels_.scale_add(rows_ + t * step_, params_.scale, shift, dim_, rows_ + t * step_);
    store(keys_, key);
    if (keys_to != nullptr) store(*keys_to, key);
    gather(values, key, rows_);
    store(values_to, key);
  }
}

void AttentionTiles::read_queries(const HeadPlace& queries, std::int64_t query, std::int64_t head) {
  prefetches_.clear();
  gather(queries, query, rows_);
  queries_ = transposed(rows_, query, query_columns_);
  slope_ = params_.slopes ? params_.slopes.data<float>()[head] : 0;
  // A sink is the first score of each softmax.
  const float* sinks = params_.sinks.data<float>();
  std::ranges::fill(softmax_.tops,
                    sinks != nullptr ? sinks[head] : std::numeric_limits<float>::lowest());
  std::ranges::fill(softmax_.totals, sinks != nullptr ? 1.0F : 0.0F);
  std::ranges::fill(softmax_.weighted, 0.0F);
}

void AttentionTiles::gather(const HeadPlace& head, std::int64_t first, float* to) const {
  constexpr std::int64_t kRowsAhead = 24;
  const DType dtype = head.dtype;
  const std::int64_t whole = dim_ / kHeadUnit * kHeadUnit;
  for (std::int64_t t = first; t < first + count(first); ++t, to += step_) {
    if (t + kRowsAhead < tokens_) prefetch(head.at(t + kRowsAhead), dim_ * head.size);
    const std::byte* from = head.at(t);
    if (dtype == DType::float32) {
      std::memcpy(to, from, dim_ * sizeof(float));
      continue;
    }
    kernels_.expand(from, whole, dtype, to);
    if (whole < dim_)
      convert(from + whole * head.size, dtype, to + whole, DType::float32, dim_ - whole);
  }
}

Strided AttentionTiles::transposed(const float* x, std::int64_t query, float* room) const {
  if (count(query) < padded_count(query)) std::fill_n(room, dim_ * kTile, 0.0F);
  kernels_.transpose_floats({x, step_}, count(query), dim_, room, kTile);
  return operands_.right(
      {room, kTile, dim_, padded_count(query), room, kTile, room + dim_ * kTile});
}

std::int64_t AttentionTiles::first_key(std::int64_t query) const {
  return std::max<std::int64_t>(0, query + 1 - window_) / kTile * kTile;
}

ScoreTile AttentionTiles::describe(float* scores, float* gradients, std::int64_t key,
                                   std::int64_t query) const {
  return {.scores = scores,
          .gradients = gradients,
          .keys = static_cast<int>(count(key)),
          .queries = static_cast<int>(padded_count(query)),
          .distance = static_cast<int>(query - key),
          .window = window_,
          .slope = slope_,
          .softcap = params_.softcap};
}

void AttentionTiles::write_dots(const KvOperand& rows, std::int64_t key, const Strided& columns,
                                std::int64_t query, float* tile) {
  multiply({tile_of(rows, key), columns, tile, kTile, count(key), padded_count(query), dim_});
}

void AttentionTiles::sum_over_keys(const Strided& weights, const KvOperand& rows, std::int64_t key,
                                   std::int64_t query, float* sums, Into into) {
  multiply({.a = weights,
            .b = tile_of(rows, key),
            .c = sums,
            .c_row_step = step_,
            .rows = count(query),
            .cols = dim_,
            .depth = count(key),
            .adds = into == Into::add});
}

void AttentionTiles::multiply(GemmArgs args) {
  args.prefetches = &prefetches_;
  args.ahead = ahead_.data();
  args.ahead_bytes = std::ssize(std::exchange(ahead_, {}));
  operands_.multiply(args);
}

void AttentionTiles::prefetch_rows(const HeadPlace& head, std::int64_t first) {
  for (std::int64_t t = first; t < first + count(first); ++t)
    prefetches_.add(head.at(t), dim_ * head.size);
}

void AttentionTiles::prefetch_next(const void* memory, size_t bytes) {
  ahead_ = {static_cast<const std::byte*>(memory), bytes};
}

void AttentionTiles::prefetch_next(const KvOperand& operand, std::int64_t key) {
  prefetch_next(operand.tile(key), operand.size * sizeof(float));
}

void AttentionTiles::store(const KvOperand& operand, std::int64_t key) const {
  float* tile = operand.tile(key);
  if (operands_.is_int16()) {
    const auto quantize =
        operand.side == Side::left ? kernels_.int16.quantize_rows : kernels_.int16.quantize_columns;
    return quantize({rows_, step_, count(key), dim_, tile, operand.step, tile + operand.scales});
  }
  for (std::int64_t t = 0; t < count(key); ++t)
    std::copy_n(rows_ + t * step_, dim_, tile + t * operand.step);
}

Strided AttentionTiles::tile_of(const KvOperand& operand, std::int64_t key) {
  return {operand.tile(key), operand.step, 1, operand.tile(key) + operand.scales};
}

}  // namespace kbit::cpu
