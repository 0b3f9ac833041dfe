#pragma once

#include <map>
#include <vector>

#include "dist/group.h"
#include "nn/batch.h"
#include "nn/spec.h"

namespace kbit {

/// A decoder's weights on their device.
struct Parameters {
  /// Linear modules.
  std::map<ModuleId, Weights> matrices;
  /// Norms and the embedding table.
  std::map<ModuleId, Tensor> tensors;
};

/// One or more projections of the same input, however each is stored.
class Linear {
 public:
  /// With `split_over`, each rank holds a share of the inputs, and their results are summed.
  explicit Linear(std::vector<Weights> parts, Group* split_over = nullptr);

  Tensor operator()(const Tensor& x, LinearOptions options = {}) const;

 private:
  std::vector<Weights> parts_;
  Group* split_over_;
};

/// What the layers share during one forward pass.
struct Pass {
  const Batch& batch;
  Cache& cache;
  /// One for each of DecoderSpec::rotaries.
  std::span<const Tensor> rotary_tables;
};

// Each block takes the residual stream x: [tokens, hidden], and returns it with its update added.

class Attention {
 public:
  Attention(const DecoderSpec& spec, int layer, const Parameters& parameters, Group& ranks);
  Tensor operator()(const Tensor& x, const Pass& pass) const;

 private:
  AttentionSpec spec_;
  int layer_;
  RmsNorm norm_;
  Linear qkv_;
  Linear output_;
};

class GatedMlp {
 public:
  GatedMlp(const DecoderSpec& spec, int layer, const Parameters& parameters, Group& ranks);
  Tensor operator()(const Tensor& x) const;

 private:
  Activation activation_;
  RmsNorm norm_;
  Linear gate_up_;
  Linear down_;
};

}  // namespace kbit
