#include "nn/blocks/gated_delta_net.h"

#include <cstdint>
#include <initializer_list>
#include <utility>

#include "nn/block.h"
#include "nn/column_list.h"
#include "nn/conv_scan.h"
#include "nn/head_norm.h"

namespace kbit {
namespace {

Partition by_key_head(const ScanShape& shape, std::int64_t size) {
  return {.size = size, .heads = shape.key_heads, .groups = shape.key_heads};
}

/// In a row that consists of `repeats` runs of parts with these `widths`: the columns of the first
/// part in all runs, then those of the second, and so on.
ColumnList deinterleaved_columns(std::initializer_list<int> widths, int repeats) {
  int run = 0;
  for (const int width : widths) run += width;
  ColumnList columns;
  int first = 0;
  for (const int width : widths) {
    columns.add_strided({first, width}, repeats, run);
    first += width;
  }
  return columns;
}

class GatedDeltaNet final : public Block {
 public:
  using Spec = GatedDeltaNetSpec;

  GatedDeltaNet(const Spec& spec, const BuildContext& context)
      : is_interleaved_(spec.interleaved),
        norm_(context.norm(Spec::kNorm)),
        qkv_(context.linear({Spec::kQkv})),
        output_gate_(context.linear({Spec::kOutputGate})),
        scan_gates_(context.linear({Spec::kBeta, Spec::kStep})),
        conv_scan_(context, context.convolution(Spec::kConv),
                   {.shape = spec.shape,
                    .delta_rule = true,
                    .log_rate = context.raw(Spec::kLogRate),
                    .step_bias = context.raw(Spec::kStepBias)}),
        head_norm_(context.norm(Spec::kHeadNorm)),
        output_(context.linear({Spec::kOutput})),
        residual_(context, Spec::kOutputNorm) {
    if (!spec.interleaved) return;
    const ScanShape& shape = spec.shape;
    const int heads = shape.heads / shape.key_heads;
    const int values = heads * shape.value_dim;
    const Tensor qkvz =
        deinterleaved_columns({shape.key_dim, shape.key_dim, values, values}, shape.key_heads)
            .upload(context.backend());
    qkv_columns_ = qkvz.slice(0, shape.qkv_width());
    output_gate_columns_ = qkvz.slice(shape.qkv_width(), shape.value_width());
    scan_gate_columns_ =
        deinterleaved_columns({heads, heads}, shape.key_heads).upload(context.backend());
  }

  Value forward(const Value& x, const ForwardContext& context, const Mode& mode) const override {
    Projections in = project(x, mode);
    Value y = conv_scan_(std::move(in.qkv), in.scan_gates, context, mode);
    y = normalize_each_head(head_norm_, y, mode);
    y = ops::gate(mode.tape, y, in.output_gate, Activation::silu);
    return residual_(x, output_(y, mode, {.residual = residual_.fused(x)}), mode);
  }

 private:
  struct Projections {
    Value qkv;
    Value output_gate;
    Value scan_gates;
  };

  Projections project(const Value& x, const Mode& mode) const {
    const Linear::Steps normalized{.norm = &norm_};
    const Value qkv = qkv_(x, mode, normalized);
    const Value scan_gates = scan_gates_(x, mode, normalized);
    if (!is_interleaved_) return {qkv, output_gate_(x, mode, normalized), scan_gates};
    return {ops::gather_columns(mode.tape, qkv, qkv_columns_),
            ops::gather_columns(mode.tape, qkv, output_gate_columns_),
            ops::gather_columns(mode.tape, scan_gates, scan_gate_columns_)};
  }

  bool is_interleaved_;
  Normalization norm_;
  Linear qkv_;
  Linear output_gate_;
  Linear scan_gates_;
  ConvScan conv_scan_;
  Normalization head_norm_;
  Linear output_;
  Residual residual_;
  /// Where the Projections are in the results of interleaved matrices.
  Tensor qkv_columns_;
  Tensor output_gate_columns_;
  Tensor scan_gate_columns_;
};

}  // namespace

void GatedDeltaNetSpec::list_modules(ModuleList& list) const {
  const Partition keys = by_key_head(shape, shape.key_width());
  const Partition values = by_key_head(shape, shape.value_width());
  const Partition heads = by_key_head(shape, shape.heads);
  list.norm(kNorm, list.decoder.hidden_size);
  if (interleaved) {
    list.fused_projection(kQkv, {by_key_head(shape, shape.qkv_width() + values.size)}, false);
    list.fused_projection(kBeta, {by_key_head(shape, 2 * heads.size)}, false).is_sensitive = true;
  } else {
    list.fused_projection(kQkv, {keys, keys, values}, false);
    for (ModuleSpec& module : list.column_parallel({{kBeta, heads}, {kStep, heads}}, false))
      module.is_sensitive = true;
    list.column_parallel({{kOutputGate, values}}, false);
  }
  list.convolution(kConv, {keys, keys, values}, taps, false);
  list.sharded_raw(kLogRate, heads);
  list.sharded_raw(kStepBias, heads);
  list.norm(kHeadNorm, shape.value_dim);
  list.row_parallel(kOutput, values, false);
  list.output_norm(kOutputNorm);
}

StateSpec GatedDeltaNetSpec::state() const {
  return ConvScan::state(shape, taps);
}

BlockCost GatedDeltaNetSpec::cost(const DecoderSpec& decoder) const {
  const std::int64_t hidden = decoder.hidden_size;
  const std::int64_t values = shape.value_width();
  const std::int64_t projected = shape.qkv_width() + values;
  BlockCost total = ConvScan::cost(shape, true);
  // The gradient of z waits until those of q, k and v are ready.
  total.backward_peak += interleaved ? projected : values;
  // The head norm, the gate (twice) and the output projection each save a row of values. The
  // further projections of the hidden state save their own inputs.
  total += {.widest = projected,
            .saved = 4 * values + (interleaved ? 2 : 3) * hidden,
            .backward_peak = 5 * values,
            .projections = interleaved ? 3 : 5,
            .projection_outputs = projected + 2 * shape.heads + hidden,
            .unfused_inputs = interleaved ? 0 : 2 * hidden};
  return total;
}

void GatedDeltaNetSpec::shard(int rank, int ranks) {
  const int heads = shape.heads / shape.key_heads;
  shape.key_heads = static_cast<int>(by_key_head(shape, shape.key_heads).range(rank, ranks).count);
  shape.heads = shape.key_heads * heads;
}

std::unique_ptr<Block> GatedDeltaNetSpec::build(const BuildContext& context) const {
  return std::make_unique<GatedDeltaNet>(*this, context);
}

}  // namespace kbit
