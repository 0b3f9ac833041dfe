#include "nn/layer.h"

#include <span>

namespace kbit {
namespace {

Value run_blocks(std::span<const std::unique_ptr<const Block>> blocks, Value x,
                 const ForwardContext& context, const Mode& mode) {
  for (const auto& block : blocks) x = block->forward(x, context, mode);
  return x;
}

}  // namespace

InputEmbedding::InputEmbedding(const DecoderSpec& spec, const Parameters& parameters)
    : tokens_(parameters, {ModuleName::embedding}), scale_(spec.embedding_scale) {
  if (spec.normalizes_embeddings)
    norm_.emplace(*parameters.backend, spec.hidden_size, spec.norm.epsilon);
  if (spec.learned_positions)
    positions_.emplace(parameters, ModuleId{ModuleName::position_embedding});
}

Value InputEmbedding::operator()(const Batch& batch, const Mode& mode) const {
  Value x = tokens_(batch.ids, mode);
  if (norm_) x = (*norm_)(x, mode);
  if (scale_ == 1 && !positions_) return x;
  return ops::scale_add(mode.tape, x, scale_,
                        positions_ ? (*positions_)(batch.layout.positions, mode) : Value());
}

Value head_input(const DecoderSpec& spec, const Normalization& final_norm, const Value& x,
                 const Mode& mode) {
  Value hidden = final_norm(x, mode);
  if (spec.head.scale == 1) return hidden;
  return ops::scale_add(mode.tape, hidden, spec.head.scale);
}

Layer::Layer(const DecoderSpec& spec, int index, const Parameters& parameters, Group& ranks) {
  BuildContext context{spec, parameters, ranks, index, spec.first_state(index)};
  for (const AnyBlockSpec& block : spec.layers[index].blocks) {
    blocks_.push_back(block->build(context));
    if (block->has_state()) ++context.state;
    if (block->writes_state()) writers_end_ = blocks_.size();
  }
  if (spec.layers[index].scales_output)
    output_scale_ = context.backend().download<float>(context.raw(LayerSpec::kOutputScale))[0];
}

Value Layer::finish(size_t first, const Value& x, const ForwardContext& context,
                    const Mode& mode) const {
  Value y = run_blocks(std::span(blocks_).subspan(first), x, context, mode);
  if (output_scale_ == 1) return y;
  return ops::scale_add(mode.tape, y, output_scale_);
}

Value Layer::forward(const Value& x, const ForwardContext& context, const Mode& mode) const {
  return finish(0, x, context, mode);
}

Value Layer::forward_outputs(const Value& x, const ForwardContext& context, const Mode& mode,
                             const Mode& output_mode) const {
  Value y = run_blocks(std::span(blocks_).first(writers_end_), x, context, mode);
  y = ops::gather_rows(mode.tape, y, context.batch.outputs);
  if (y.data.rows() == 0) return y;
  return finish(writers_end_, y, context, output_mode);
}

}  // namespace kbit
