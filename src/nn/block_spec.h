// A layer is a list of blocks: attention, an MLP, a mixture of experts. A BlockSpec describes one
// as data, so that loading, sharding, memory and time can be planned without any weights.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <variant>
#include <vector>

#include "nn/module_spec.h"
#include "nn/state.h"

namespace kbit {

class Block;
struct BuildContext;
struct DecoderSpec;

/// Collects the modules that blocks declare. The references and spans that it returns, for setting
/// further fields, are valid until the next call.
struct ModuleList {
  /// One output of a group of projections.
  struct Projection {
    ModuleName name;
    Partition outputs;
  };

  /// A norm, which every rank holds. Nothing is added if NormSpec marks the name as absent.
  void norm(ModuleName name, std::int64_t size);
  /// The norm on a block's output, if the model has those.
  void output_norm(ModuleName name);
  /// An RMSNorm of column-parallel channels, in `groups` equal runs that are normalized separately.
  /// See ShardedNorm.
  void sharded_norm(ModuleName name, const Partition& channels, int groups = 1);

  /// A raw tensor that every rank holds, or one that is sharded, as a value for each head is.
  ModuleSpec& raw(ModuleName name, std::int64_t size);
  ModuleSpec& sharded_raw(ModuleName name, const Partition& values);
  /// A depthwise convolution. `channels` are its Sharding::sections.
  void convolution(ModuleName name, std::vector<Partition> channels, int taps, bool has_bias);

  /// A linear module that every rank holds.
  ModuleSpec& replicated(ModuleName name, std::int64_t outputs, std::int64_t inputs, bool has_bias);
  /// Up to three projections of one input, whose names must be consecutive. Every rank holds the
  /// replicated ones whole. `inputs` is the hidden size unless it is given.
  std::span<ModuleSpec> replicated_group(std::initializer_list<Projection> group, bool has_bias,
                                         std::int64_t inputs = 0);
  std::span<ModuleSpec> column_parallel(std::initializer_list<Projection> group, bool has_bias,
                                        std::int64_t inputs = 0);
  /// One projection of the hidden state whose outputs are these Sharding::sections.
  ModuleSpec& fused_projection(ModuleName name, std::vector<Partition> outputs, bool has_bias);
  /// A projection of column-parallel results. `outputs` is the hidden size unless it is given.
  ModuleSpec& row_parallel(ModuleName name, const Partition& inputs, bool has_bias,
                           std::int64_t outputs = 0);

  const DecoderSpec& decoder;
  /// The layer whose modules are being added.
  int layer = -1;
  std::vector<ModuleSpec> modules;
};

/// What a block costs for each token, beyond the matmuls that its modules imply. Sizes count
/// values, and leave out the residual stream, which the memory plans add for every block.
struct BlockCost {
  /// The size of the largest intermediate result in inference.
  std::int64_t widest = 0;
  /// The activations saved for the backward pass, with LoRA on every linear module.
  std::int64_t saved = 0;
  /// The temporaries at the peak of the backward pass.
  std::int64_t backward_peak = 0;
  /// What a GPU's kernels need at most beyond that peak.
  std::int64_t gpu_workspace = 0;
  /// What a batch with shared prefixes needs beyond that peak, for its copies of whole sequences.
  std::int64_t shared_prefix_workspace = 0;
  /// What each CPU thread needs in the backward pass, for each token of the longest sequence.
  std::int64_t thread_workspace = 0;
  /// The size of the side values that the block sets, which last for the whole pass.
  std::int64_t side_values = 0;
  /// The number of linear modules that a token passes through, and the sum of their outputs.
  std::int64_t projections = 0;
  std::int64_t projection_outputs = 0;
  /// The further inputs that are saved when the projections of a group cannot be fused.
  std::int64_t unfused_inputs = 0;
  /// The multiply-adds of the forward pass that do not depend on the context, such as a scan's.
  std::int64_t work_per_token = 0;
  /// The multiply-adds of the forward pass for each earlier token of the sequence.
  std::int64_t work_per_context_token = 0;

  /// The cost of this block followed by another: peaks take the maximum, and the rest adds up.
  void operator+=(const BlockCost& next);
};

/// Derive from BlockSpecOf rather than from this class.
class BlockSpec {
 public:
  virtual ~BlockSpec() = default;

  /// Adds the block's modules, in the order in which its forward pass uses them.
  virtual void list_modules(ModuleList& list) const = 0;
  /// What the block remembers of earlier tokens. Without a state it treats each token by itself.
  virtual StateSpec state() const = 0;
  virtual BlockCost cost(const DecoderSpec& decoder) const = 0;
  /// Shrinks the block to one rank's shard, by the same partitions that its modules declare.
  virtual void shard(int rank, int ranks) = 0;
  virtual std::unique_ptr<Block> build(const BuildContext& context) const = 0;

  bool has_state() const { return !std::holds_alternative<std::monostate>(state()); }
  /// Whether later tokens depend on this block, so that it must see every token.
  bool writes_state() const { return has_state() && !std::holds_alternative<SharedKv>(state()); }
  virtual std::unique_ptr<BlockSpec> clone() const = 0;
  virtual bool equals(const BlockSpec& other) const = 0;
};

/// Implements `clone` and `equals` with the copy constructor and the `==` of `Spec`.
template <class Spec>
class BlockSpecOf : public BlockSpec {
 public:
  std::unique_ptr<BlockSpec> clone() const final {
    return std::make_unique<Spec>(static_cast<const Spec&>(*this));
  }
  bool equals(const BlockSpec& other) const final {
    const auto* same_kind = dynamic_cast<const Spec*>(&other);
    return same_kind != nullptr && *same_kind == static_cast<const Spec&>(*this);
  }
  bool operator==(const BlockSpecOf& /*other*/) const { return true; }

 private:
  BlockSpecOf() = default;
  friend Spec;
};

/// Owns a BlockSpec of any kind, and is copied and compared by value.
class AnyBlockSpec {
 public:
  template <class Spec>
  AnyBlockSpec(const BlockSpecOf<Spec>& spec) : spec_(spec.clone()) {}
  AnyBlockSpec(const AnyBlockSpec& other) : spec_(other->clone()) {}
  AnyBlockSpec(AnyBlockSpec&&) = default;
  AnyBlockSpec& operator=(AnyBlockSpec other) {
    spec_.swap(other.spec_);
    return *this;
  }

  const BlockSpec* operator->() const { return spec_.get(); }
  BlockSpec* operator->() { return spec_.get(); }
  /// Null if the block is of another kind.
  template <class Spec>
  const Spec* as() const {
    return dynamic_cast<const Spec*>(spec_.get());
  }
  template <class Spec>
  Spec* as() {
    return dynamic_cast<Spec*>(spec_.get());
  }
  bool operator==(const AnyBlockSpec& other) const { return spec_->equals(*other.spec_); }

 private:
  std::unique_ptr<BlockSpec> spec_;
};

}  // namespace kbit
