// Reading and writing checkpoints in which an MoE block's experts are stacked into 3-D tensors. The
// biases of a stack NAME are NAME_bias, of the shape [experts, outputs].
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "formats/checkpoint_writer.h"
#include "model/formats/tensor_claims.h"
#include "model/loading/module_reader.h"

namespace kbit {

/// Replaces each stack by views of its experts' tensors, under the names that they have when saved
/// separately. StoredTensor::name remains the stack's, and a transposed stack gives transposed
/// views.
/// Gives nothing if there is nothing to replace.
std::optional<TensorIndex> unstack_experts(const TensorIndex& tensors, const Family& family,
                                           const DecoderSpec& spec);

/// How a format names the two tensors of a quantized stack.
struct QuantizedStack {
  /// What follows the stack's name in the checkpoint, and a module's name once it is split.
  struct Suffixes {
    std::string_view of_stack;
    std::string_view of_module;
  };

  /// The codes are [experts, outputs, ...], and the scales are [experts, ...].
  Suffixes codes;
  Suffixes scales;
  /// Whether that holds in families with transposed stacks too. Otherwise those are refused.
  bool is_never_transposed = false;
};

/// Works like `unstack_experts`, but an expert's gate and up projections both get all the scales of
/// the two, since a block of scales may straddle them.
void unstack_quantized_experts(TensorIndex& tensors, const Family& family, const DecoderSpec& spec,
                               const QuantizedStack& form);

/// The modules of one stack, in the order of its elements.
using ExpertStack = std::vector<const ModulePlan*>;

/// The stacks that a checkpoint of this plan has. Experts that are quantized, or that differ in
/// their types, are saved separately.
std::vector<ExpertStack> stacks_to_save(const LoadPlan& plan);
void write_stack(CheckpointWriter& writer, const ExpertFormat& format, const ExpertStack& stack,
                 ModuleReader& reader);

}  // namespace kbit
