#include "nn/decoder.h"

#include <utility>

#include "base/interrupt.h"
#include "ops/ops.h"

namespace kbit {

Decoder::Decoder(DecoderSpec spec, const Parameters& parameters, std::shared_ptr<Group> ranks)
    : spec_(std::move(spec)),
      ranks_(std::move(ranks)),
      embedding_(parameters.tensors.at({Role::embedding})),
      rotary_tables_(spec_.rotaries.size()),
      norm_{parameters.tensors.at({Role::final_norm}), spec_.norm_epsilon},
      head_(parameters.matrices.at({Role::head})) {
  for (const RotarySpec& rotary : spec_.rotaries) {
    frequencies_.push_back(embedding_.backend().upload(rotary_frequencies(rotary)));
  }
  for (int i = 0; i < std::ssize(spec_.layers); ++i) {
    layers_.push_back({{spec_, i, parameters, *ranks_}, {spec_, i, parameters, *ranks_}});
  }
}

Tensor Decoder::forward(const Batch& batch, Cache& cache) {
  for (size_t i = 0; i < frequencies_.size(); ++i) {
    rotary_tables_[i] = ops::rotary_table(batch.layout.positions, frequencies_[i]);
  }
  const Pass pass{batch, cache, rotary_tables_};
  Tensor x = ops::take_rows(embedding_, batch.ids);
  for (const Layer& layer : layers_) {
    check_interrupt();
    x = layer.attention(x, pass);
    // The last attention has filled the cache, and nothing reads the other rows after it.
    if (&layer == &layers_.back()) x = ops::take_rows(x, batch.outputs);
    x = layer.mlp(x);
  }
  return ops::rms_norm(x, norm_);
}

Tensor Decoder::logits(const Tensor& hidden) const {
  return ops::linear(hidden, {&head_, 1}, {});
}

Tensor Decoder::select_tokens(const Tensor& hidden, std::span<const Draw> draws) const {
  return ops::select_tokens(hidden, head_, draws);
}

Tensor Decoder::token_losses(const Tensor& hidden, const Tensor& targets) const {
  return ops::token_losses(hidden, head_, targets);
}

}  // namespace kbit
