// The blocks of a layer. Each takes the residual stream x: [tokens, hidden], and returns it with
// its update added.
#pragma once

#include <span>
#include <variant>
#include <vector>

#include "dist/group.h"
#include "nn/batch.h"
#include "nn/embedding.h"
#include "nn/linear.h"
#include "nn/norm.h"

namespace kbit {

/// Adds a block's update to the residual stream. Each rank holds a share of the update.
class Residual {
 public:
  /// The update is normalized first, if the model has that norm.
  Residual(Normalization output_norm, Group& ranks)
      : norm_(std::move(output_norm)), ranks_(&ranks) {}

  /// What the block's last operation should add to its result, to save a pass. May be absent.
  Value fused(const Value& x) const;
  /// The new stream, from the old one and that result.
  Value operator()(const Value& x, Value update, const Mode& mode) const;

 private:
  Normalization norm_;
  Group* ranks_;
};

/// What attention needs of a forward pass.
struct Pass {
  const Batch& batch;
  DecoderCache& cache;
  /// One for each of DecoderSpec::ropes.
  std::span<const Tensor> rope_tables;
};

class Attention {
 public:
  Attention(const DecoderSpec& spec, int layer, const Parameters& parameters, Group& ranks);
  Value operator()(const Value& x, const Pass& pass, const Mode& mode) const;

 private:
  Value with_qk_norm(Value qkv, const Mode& mode) const;

  AttentionSpec spec_;
  int layer_;
  RopeStyle rope_style_;
  AttentionParams params_;
  Normalization norm_;
  Linear qkv_;
  Normalization query_norm_;
  Normalization key_norm_;
  Linear output_;
  Residual residual_;
};

class Mlp {
 public:
  Mlp(const DecoderSpec& spec, int layer, const Parameters& parameters, Group& ranks);
  Value operator()(const Value& x, const Mode& mode) const;

 private:
  MlpSpec spec_;
  Normalization norm_;
  Linear up_;
  Linear down_;
  Residual residual_;
};

class Experts {
 public:
  Experts(const DecoderSpec& spec, int layer, const Parameters& parameters, Group& ranks);
  Value operator()(const Value& x, const Mode& mode) const;

 private:
  // Each gives a row for every entry of `experts`. The second can be traced and adapted.
  Value grouped(const Tensor& x, const Tensor& experts) const;
  Value one_by_one(const Value& x, const Tensor& experts, const Mode& mode) const;

  MlpSpec spec_;
  Normalization norm_;
  Linear router_;
  std::vector<Linear> up_;
  std::vector<Linear> down_;
  std::vector<std::vector<Weights>> up_groups_;
  std::vector<std::vector<Weights>> down_groups_;
  /// False if ranks share experts of which only some are int8: see ops::with_shared_int8_scale.
  bool take_same_input_ = true;
  Residual residual_;
};

struct Layer {
  Layer(const DecoderSpec& spec, int index, const Parameters& parameters, Group& ranks);
  Value feed_forward(const Value& x, const Mode& mode) const;

  Attention attention;
  std::variant<Mlp, Experts> mlp;
};

/// The residual stream before the first layer.
Value embed(const DecoderSpec& spec, const Parameters& parameters, const Batch& batch,
            const Mode& mode);

}  // namespace kbit
