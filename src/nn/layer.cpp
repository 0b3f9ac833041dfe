#include "nn/layer.h"

#include <span>

#include "nn/embedding.h"

namespace kbit {
namespace {

Value run_blocks(std::span<const std::unique_ptr<const Block>> blocks, Value x,
                 const ForwardContext& context, const Mode& mode) {
  for (const auto& block : blocks) x = block->forward(x, context, mode);
  return x;
}

}  // namespace

Value embed(const DecoderSpec& spec, const Parameters& parameters, const Batch& batch,
            const Mode& mode) {
  Value x = Embedding(parameters, {ModuleName::embedding})(batch.ids, mode);
  if (spec.embedding_scale == 1 && !spec.learned_positions) return x;
  Value positions;
  if (spec.learned_positions)
    positions =
        Embedding(parameters, {ModuleName::position_embedding})(batch.layout.positions, mode);
  return ops::scale_add(mode.tape, x, spec.embedding_scale, positions);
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
    if (!block->has_state()) continue;
    ++context.state;
    first_stateless_ = blocks_.size();
  }
}

Value Layer::forward(const Value& x, const ForwardContext& context, const Mode& mode) const {
  return run_blocks(blocks_, x, context, mode);
}

Value Layer::forward_outputs(const Value& x, const ForwardContext& context, const Mode& mode,
                             const Mode& output_mode) const {
  const std::span blocks(blocks_);
  Value y = run_blocks(blocks.first(first_stateless_), x, context, mode);
  y = ops::gather_rows(mode.tape, y, context.batch.outputs);
  return run_blocks(blocks.subspan(first_stateless_), y, context, output_mode);
}

}  // namespace kbit
