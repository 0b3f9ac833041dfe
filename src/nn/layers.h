#pragma once

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "dist/group.h"
#include "nn/batch.h"
#include "nn/spec.h"

namespace kbit {

/// A decoder's weights on their device.
struct Parameters {
  std::map<ModuleId, Weights> matrices;
  std::map<ModuleId, Norm> norms;
  std::map<ModuleId, Tensor> tables;
};

/// One or more projections of the same input, however each is stored.
class Linear {
 public:
  explicit Linear(std::vector<Weights> parts) : parts_(std::move(parts)) {}

  Tensor operator()(const Tensor& x, const LinearOptions& options = {}) const;

 private:
  std::vector<Weights> parts_;
};

/// Adds a block's update to the residual stream. Each rank holds a share of the update.
class Residual {
 public:
  /// The update is normalized first, if `parameters` has the norm `output_norm`.
  Residual(const Parameters& parameters, ModuleId output_norm, Group& ranks);

  /// What the block's last operation should add to its result, to save a pass. May be absent.
  Tensor fused(const Tensor& x) const;
  /// The new stream, from the old one and that result.
  Tensor operator()(const Tensor& x, Tensor update) const;

 private:
  /// Its weight may be absent.
  Norm norm_;
  Group* ranks_;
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
  Pairing pairing_;
  Scoring scoring_;
  Norm norm_;
  Linear qkv_;
  /// For queries, then keys.
  std::optional<std::pair<Norm, Norm>> head_norms_;
  Linear output_;
  Residual residual_;
};

class Mlp {
 public:
  Mlp(const DecoderSpec& spec, int layer, const Parameters& parameters, Group& ranks);
  Tensor operator()(const Tensor& x) const;

 private:
  MlpSpec spec_;
  Norm norm_;
  Linear up_;
  Linear down_;
  Residual residual_;
};

class Experts {
 public:
  Experts(const DecoderSpec& spec, int layer, const Parameters& parameters, Group& ranks);
  Tensor operator()(const Tensor& x) const;

 private:
  MlpSpec spec_;
  Norm norm_;
  Linear router_;
  std::vector<std::vector<Weights>> up_;
  std::vector<std::vector<Weights>> down_;
  Residual residual_;
};

}  // namespace kbit
