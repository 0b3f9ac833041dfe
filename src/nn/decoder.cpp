#include "nn/decoder.h"

#include <utility>

#include "base/interrupt.h"
#include "ops/ops.h"

namespace kbit {

Decoder::Decoder(DecoderSpec spec, const Parameters& parameters, std::shared_ptr<Group> ranks)
    : spec_(std::move(spec)),
      ranks_(std::move(ranks)),
      embedding_(parameters.tables.at({Role::embedding})),
      rotary_tables_(spec_.rotaries.size()),
      norm_(parameters.norms.at({Role::final_norm})),
      head_{parameters.matrices.at({Role::head}), spec_.head.cap} {
  if (spec_.learned_positions)
    position_embedding_ = parameters.tables.at({Role::position_embedding});
  for (const RotarySpec& rotary : spec_.rotaries)
    rotaries_.push_back(make_rotary(embedding_.backend(), rotary));
  for (int i = 0; i < std::ssize(spec_.layers); ++i) {
    const Attention attention(spec_, i, parameters, *ranks_);
    if (spec_.layers[i].mlp.experts) {
      layers_.push_back({attention, Experts(spec_, i, parameters, *ranks_)});
    } else {
      layers_.push_back({attention, Mlp(spec_, i, parameters, *ranks_)});
    }
  }
}

Tensor Decoder::embed(const Batch& batch) const {
  Tensor x = ops::take_rows(embedding_, batch.ids);
  if (spec_.embedding_scale == 1 && !position_embedding_) return x;
  return ops::scale_add(
      x, spec_.embedding_scale,
      position_embedding_ ? ops::take_rows(position_embedding_, batch.layout.positions) : Tensor());
}

Tensor Decoder::forward(const Batch& batch, Cache& cache) {
  for (size_t i = 0; i < rotaries_.size(); ++i)
    rotary_tables_[i] = ops::rotary_table(batch.layout, rotaries_[i]);
  const Pass pass{batch, cache, rotary_tables_};
  Tensor x = embed(batch);
  for (const Layer& layer : layers_) {
    check_interrupt();
    x = layer.attention(x, pass);
    // The last attention has filled the cache, and nothing reads the other rows after it.
    if (&layer == &layers_.back()) x = ops::take_rows(x, batch.outputs);
    x = std::visit([&](const auto& mlp) { return mlp(x); }, layer.mlp);
  }
  return ops::normalize(x, norm_);
}

Tensor Decoder::logits(const Tensor& hidden) const {
  return ops::logits(hidden, head_);
}

Tensor Decoder::select_tokens(const Tensor& hidden, std::span<const Draw> draws) const {
  return ops::select_tokens(hidden, head_, draws);
}

Tensor Decoder::token_losses(const Tensor& hidden, const Tensor& targets) const {
  return ops::token_losses(hidden, head_, targets);
}

}  // namespace kbit
