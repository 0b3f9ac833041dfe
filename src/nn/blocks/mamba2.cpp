#include "nn/blocks/mamba2.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "base/range.h"
#include "nn/block.h"
#include "nn/column_list.h"
#include "nn/conv_scan.h"

namespace kbit {
namespace {

Partition by_ssm_head(const ScanShape& shape, std::int64_t size) {
  return {.size = size, .heads = shape.heads, .groups = shape.key_heads};
}

Partition by_ssm_group(const ScanShape& shape, std::int64_t size) {
  return {.size = size, .heads = shape.key_heads, .groups = shape.key_heads};
}

/// The columns of C, B and u, in a row that has u, B and C from column `first` on.
Tensor scan_order(Backend& backend, const ScanShape& shape, std::int64_t first) {
  const Range u{first, shape.value_width()};
  const Range b{u.end(), shape.key_width()};
  const Range c{b.end(), shape.key_width()};
  return ColumnList().add(c).add(b).add(u).upload(backend);
}

ConvParams conv_in_scan_order(const BuildContext& context, const ScanShape& shape) {
  Backend& backend = context.backend();
  const Tensor order = scan_order(backend, shape, 0);
  const auto reordered = [&](const Tensor& stored) {
    Tensor result = backend.allocate(DType::float32, stored.rows(), stored.cols());
    backend.copy(backend.gather_columns(stored, order), result, Into::replace);
    return result;
  };
  const ConvParams conv = context.convolution(Mamba2Spec::kConv);
  return {reordered(conv.weight), conv.bias ? reordered(conv.bias) : Tensor()};
}

class Mamba2 final : public Block {
 public:
  using Spec = Mamba2Spec;

  Mamba2(const Spec& spec, const BuildContext& context)
      : shape_(spec.shape),
        norm_(context.norm(Spec::kNorm)),
        input_(context.linear({Spec::kInput})),
        scan_columns_(scan_order(context.backend(), shape_, shape_.value_width())),
        conv_scan_(context, conv_in_scan_order(context, shape_),
                   {.shape = shape_,
                    .log_rate = context.raw(Spec::kLogRate),
                    .step_bias = context.raw(Spec::kStepBias),
                    .skip = context.raw(Spec::kSkip),
                    .min_step = spec.min_step,
                    .max_step = spec.max_step}),
        gated_norm_(context.sharded_norm(Spec::kGatedNorm)),
        output_(context.linear({Spec::kOutput})),
        residual_(context, Spec::kOutputNorm) {}

  Value forward(const Value& x, const ForwardContext& context, const Mode& mode) const override {
    Value y = input_(x, mode, {.norm = &norm_});
    const Value z = ops::slice_columns(mode.tape, y, 0, shape_.value_width());
    const Value steps =
        ops::slice_columns(mode.tape, y, y.data.cols() - shape_.heads, shape_.heads);
    y = ops::gather_columns(mode.tape, y, scan_columns_);
    y = conv_scan_(std::move(y), steps, context, mode);
    y = ops::gate(mode.tape, y, z, Activation::silu);
    y = gated_norm_(y, mode);
    return residual_(x, output_(y, mode, {.residual = residual_.fused(x)}), mode);
  }

 private:
  ScanShape shape_;
  Normalization norm_;
  Linear input_;
  /// Where C, B and u are in the result of `input_`.
  Tensor scan_columns_;
  ConvScan conv_scan_;
  ShardedNorm gated_norm_;
  Linear output_;
  Residual residual_;
};

}  // namespace

void Mamba2Spec::list_modules(ModuleList& list) const {
  const Partition values = by_ssm_head(shape, shape.value_width());
  const Partition heads = by_ssm_head(shape, shape.heads);
  const Partition keys = by_ssm_group(shape, shape.key_width());
  list.norm(kNorm, list.decoder.hidden_size);
  list.fused_projection(kInput, {values, values, keys, keys, heads}, projection_bias);
  list.convolution(kConv, {values, keys, keys}, taps, conv_bias);
  for (const ModuleName name : {kLogRate, kStepBias, kSkip}) list.sharded_raw(name, heads);
  list.sharded_norm(kGatedNorm, values, shape.key_heads);
  list.row_parallel(kOutput, values, projection_bias);
  list.output_norm(kOutputNorm);
}

StateSpec Mamba2Spec::state() const {
  return ConvScan::state(shape, taps);
}

BlockCost Mamba2Spec::cost(const DecoderSpec& decoder) const {
  const std::int64_t values = shape.value_width();
  const std::int64_t projected = values + shape.qkv_width() + shape.heads;
  BlockCost total = ConvScan::cost(shape, false);
  // The gradient of z waits until those of u, B and C are ready.
  total.backward_peak += values;
  // The gate (twice), the gated norm and the output projection each save a row of values.
  total += {.widest = std::max(projected, 2 * (values + foreign_values)),
            .saved = 4 * values + foreign_values,
            .backward_peak = 5 * values + 3 * foreign_values,
            .projections = 2,
            .projection_outputs = projected + decoder.hidden_size};
  return total;
}

void Mamba2Spec::shard(int rank, int ranks) {
  const Range heads = by_ssm_head(shape, shape.heads).range(rank, ranks);
  const Range groups = by_ssm_group(shape, shape.key_heads).range(rank, ranks);
  if (ranks > shape.key_heads) foreign_values = (shape.heads - heads.count) * shape.value_dim;
  shape.heads = static_cast<int>(heads.count);
  shape.key_heads = static_cast<int>(groups.count);
}

std::unique_ptr<Block> Mamba2Spec::build(const BuildContext& context) const {
  return std::make_unique<Mamba2>(*this, context);
}

}  // namespace kbit
