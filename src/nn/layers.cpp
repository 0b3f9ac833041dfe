#include "nn/layers.h"

#include <utility>

#include "ops/ops.h"

namespace kbit {
namespace {

std::vector<Weights> projections(const Parameters& parameters, int layer,
                                 std::initializer_list<Role> roles) {
  std::vector<Weights> parts;
  for (const Role role : roles) parts.push_back(parameters.matrices.at({role, layer}));
  return parts;
}

}  // namespace

Linear::Linear(std::vector<Weights> parts, Group* split_over)
    : parts_(std::move(parts)), split_over_(split_over) {}

Tensor Linear::operator()(const Tensor& x, LinearOptions options) const {
  if (split_over_ == nullptr) return ops::linear(x, parts_, options);
  // The sum must hold the residual once.
  if (split_over_->rank() != 0) options.residual = {};
  return ops::all_reduce_sum(ops::linear(x, parts_, options), *split_over_);
}

Attention::Attention(const DecoderSpec& spec, int layer, const Parameters& parameters, Group& ranks)
    : spec_(spec.layers[layer].attention),
      layer_(layer),
      norm_{parameters.tensors.at({Role::attention_norm, layer}), spec.norm_epsilon},
      qkv_(projections(parameters, layer, {Role::query, Role::key, Role::value})),
      output_(projections(parameters, layer, {Role::attention_output}), &ranks) {}

Tensor Attention::operator()(const Tensor& x, const Pass& pass) const {
  const Tensor qkv = qkv_(x, {.norm = &norm_});
  ops::rotate(qkv, spec_.shape, pass.rotary_tables[spec_.rotary]);
  const Tensor mixed =
      ops::attention(qkv, pass.cache.layer(layer_), pass.batch.layout, spec_.scale);
  return output_(mixed, {.residual = x});
}

GatedMlp::GatedMlp(const DecoderSpec& spec, int layer, const Parameters& parameters, Group& ranks)
    : activation_(spec.layers[layer].mlp.activation),
      norm_{parameters.tensors.at({Role::mlp_norm, layer}), spec.norm_epsilon},
      gate_up_(projections(parameters, layer, {Role::gate, Role::up})),
      down_(projections(parameters, layer, {Role::down}), &ranks) {}

Tensor GatedMlp::operator()(const Tensor& x) const {
  const Tensor hidden = gate_up_(x, {.norm = &norm_, .gated_by = activation_});
  return down_(hidden, {.residual = x});
}

}  // namespace kbit
