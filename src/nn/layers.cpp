#include "nn/layers.h"

#include "ops/ops.h"

namespace kbit {
namespace {

/// Those of the modules that the model has.
std::vector<Weights> projections(const Parameters& parameters, std::initializer_list<Role> roles,
                                 int layer, int expert = -1) {
  std::vector<Weights> parts;
  for (const Role role : roles) {
    const auto found = parameters.matrices.find({role, layer, expert});
    if (found != parameters.matrices.end()) parts.push_back(found->second);
  }
  return parts;
}

}  // namespace

Tensor Linear::operator()(const Tensor& x, const LinearOptions& options) const {
  return ops::linear(x, parts_, options);
}

Residual::Residual(const Parameters& parameters, ModuleId output_norm, Group& ranks)
    : ranks_(&ranks) {
  if (parameters.norms.contains(output_norm)) norm_ = parameters.norms.at(output_norm);
}

Tensor Residual::fused(const Tensor& x) const {
  // The sum over the ranks must hold the stream once.
  return !norm_.weight && ranks_->rank() == 0 ? x : Tensor();
}

Tensor Residual::operator()(const Tensor& x, Tensor update) const {
  update = ops::all_reduce_sum(std::move(update), *ranks_);
  return norm_.weight ? ops::scale_add(ops::normalize(update, norm_), 1, x) : update;
}

Attention::Attention(const DecoderSpec& spec, int layer, const Parameters& parameters, Group& ranks)
    : spec_(spec.layers[layer].attention),
      layer_(layer),
      pairing_(spec_.rotary ? spec.rotaries[*spec_.rotary].pairing : Pairing::halves),
      scoring_{.scale = spec_.scale, .cap = spec_.cap, .window = spec_.window},
      norm_(parameters.norms.at({Role::attention_norm, layer})),
      qkv_(projections(parameters, {Role::query, Role::key, Role::value}, layer)),
      output_(projections(parameters, {Role::attention_output}, layer)),
      residual_(parameters, {Role::attention_output_norm, layer}, ranks) {
  if (spec_.alibi) scoring_.slopes = norm_.weight.backend().upload(alibi_slopes(spec_.shape.heads));
  if (spec_.head_norms) {
    head_norms_.emplace(parameters.norms.at({Role::query_norm, layer}),
                        parameters.norms.at({Role::key_norm, layer}));
  }
}

Tensor Attention::operator()(const Tensor& x, const Pass& pass) const {
  const Tensor qkv = qkv_(x, {.norm = &norm_});
  if (head_norms_) ops::normalize_heads(qkv, spec_.shape, head_norms_->first, head_norms_->second);
  if (spec_.rotary) ops::rotate(qkv, spec_.shape, pass.rotary_tables[*spec_.rotary], pairing_);
  const Tensor mixed = ops::attention(qkv, pass.cache.layer(layer_), pass.batch.layout, scoring_);
  return residual_(x, output_(mixed, {.residual = residual_.fused(x)}));
}

Mlp::Mlp(const DecoderSpec& spec, int layer, const Parameters& parameters, Group& ranks)
    : spec_(spec.layers[layer].mlp),
      norm_(parameters.norms.at({Role::mlp_norm, layer})),
      up_(projections(parameters, {Role::gate, Role::up}, layer)),
      down_(projections(parameters, {Role::down}, layer)),
      residual_(parameters, {Role::mlp_output_norm, layer}, ranks) {}

Tensor Mlp::operator()(const Tensor& x) const {
  const Tensor hidden =
      up_(x, {.norm = &norm_, .activation = spec_.activation, .gated = spec_.gated});
  return residual_(x, down_(hidden, {.residual = residual_.fused(x)}));
}

Experts::Experts(const DecoderSpec& spec, int layer, const Parameters& parameters, Group& ranks)
    : spec_(spec.layers[layer].mlp),
      norm_(parameters.norms.at({Role::mlp_norm, layer})),
      router_(projections(parameters, {Role::router}, layer)),
      residual_(parameters, {Role::mlp_output_norm, layer}, ranks) {
  for (int expert = 0; expert < spec_.experts->count; ++expert) {
    up_.push_back(projections(parameters, {Role::expert_gate, Role::expert_up}, layer, expert));
    down_.push_back(projections(parameters, {Role::expert_down}, layer, expert));
  }
}

Tensor Experts::operator()(const Tensor& x) const {
  const Tensor input = ops::normalize(x, norm_);
  const auto [experts, shares] =
      ops::route(router_(input), spec_.experts->chosen, spec_.experts->rescaled);
  const Tensor hidden = ops::grouped_linear(input, experts, up_,
                                            {.activation = spec_.activation, .gated = spec_.gated});
  const Tensor updates = ops::grouped_linear(hidden, experts, down_, {});
  return residual_(x, ops::mix(updates, shares, residual_.fused(x)));
}

}  // namespace kbit
