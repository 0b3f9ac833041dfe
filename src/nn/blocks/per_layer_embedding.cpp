#include "nn/blocks/per_layer_embedding.h"

#include <cmath>
#include <cstdint>
#include <numbers>

#include "nn/block.h"
#include "nn/embedding.h"
#include "nn/head_norm.h"

namespace kbit {
namespace {

class PerLayerEmbedding final : public Block {
 public:
  using Spec = PerLayerEmbeddingSpec;

  PerLayerEmbedding(const Spec& spec, const BuildContext& context)
      : spec_(spec),
        table_(context.parameters, {Spec::kTable, context.layer}),
        projection_(context.linear({Spec::kProjection})),
        norm_(context.norm(Spec::kNorm)) {}

  Value forward(const Value& x, const ForwardContext& context, const Mode& mode) const override {
    Value p = table_(context.batch.ids, mode);
    p = ops::scale_add(mode.tape, p, std::sqrt(static_cast<float>(spec_.width)), project(x, mode));
    context.side_values[spec_.side_value] =
        ops::scale_add(mode.tape, p, 1 / std::numbers::sqrt2_v<float>);
    return x;
  }

 private:
  Value project(const Value& x, const Mode& mode) const {
    const float scale = 1 / std::sqrt(static_cast<float>(x.data.cols()));
    const Value projected = ops::scale_add(mode.tape, projection_(x, mode, {}), scale);
    return normalize_each_head(norm_, projected, mode);
  }

  Spec spec_;
  Embedding table_;
  Linear projection_;
  Normalization norm_;
};

class PerLayerInput final : public Block {
 public:
  using Spec = PerLayerInputSpec;

  PerLayerInput(const Spec& spec, const BuildContext& context)
      : spec_(spec),
        first_column_(std::int64_t{context.layer} * spec.width),
        gate_(context.linear({Spec::kGate})),
        output_(context.linear({Spec::kOutput})),
        output_norm_(context.norm(Spec::kOutputNorm)) {}

  Value forward(const Value& x, const ForwardContext& context, const Mode& mode) const override {
    Value input = ops::slice_columns(mode.tape, context.side_values[spec_.side_value],
                                     first_column_, spec_.width);
    if (context.has_only_outputs(x))
      input = ops::gather_rows(mode.tape, input, context.batch.outputs);
    input = ops::gate(mode.tape, input, gate_(x, mode, {}), spec_.activation);
    return ops::scale_add(mode.tape, output_norm_(output_(input, mode, {}), mode), 1, x);
  }

 private:
  Spec spec_;
  std::int64_t first_column_;
  Linear gate_;
  Linear output_;
  Normalization output_norm_;
};

}  // namespace

void PerLayerEmbeddingSpec::list_modules(ModuleList& list) const {
  const std::int64_t all_layers = std::ssize(list.decoder.layers) * width;
  list.modules.push_back({{kTable, list.layer}, ModuleKind::embedding, tokens, all_layers});
  list.modules.back().stays_on_host = true;
  list.replicated(kProjection, all_layers, list.decoder.hidden_size, false);
  list.norm(kNorm, width);
}

BlockCost PerLayerEmbeddingSpec::cost(const DecoderSpec& decoder) const {
  const std::int64_t all_layers = std::ssize(decoder.layers) * width;
  return {.widest = all_layers,
          .saved = all_layers,
          .backward_peak = 3 * all_layers,
          .side_values = all_layers,
          .projections = 1,
          .projection_outputs = all_layers};
}

std::unique_ptr<Block> PerLayerEmbeddingSpec::build(const BuildContext& context) const {
  return std::make_unique<PerLayerEmbedding>(*this, context);
}

void PerLayerInputSpec::list_modules(ModuleList& list) const {
  const int hidden = list.decoder.hidden_size;
  list.replicated(kGate, width, hidden, false);
  list.replicated(kOutput, hidden, width, false);
  list.norm(kOutputNorm, hidden);
}

BlockCost PerLayerInputSpec::cost(const DecoderSpec& decoder) const {
  return {.widest = 2L * width,
          .saved = 3L * width,
          .backward_peak = 5L * width,
          .projections = 2,
          .projection_outputs = width + decoder.hidden_size};
}

std::unique_ptr<Block> PerLayerInputSpec::build(const BuildContext& context) const {
  return std::make_unique<PerLayerInput>(*this, context);
}

}  // namespace kbit
