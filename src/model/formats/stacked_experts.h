// Reading and writing checkpoints in which an MoE block's experts are stacked into 3-D tensors. The
// biases of a stack NAME are NAME_bias, of the shape [experts, outputs].
#pragma once

#include <optional>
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

/// The modules of one stack, in the order of its elements.
using ExpertStack = std::vector<const ModulePlan*>;

/// The stacks that a checkpoint of this plan has. Experts that are quantized, or that differ in
/// their types, are saved separately.
std::vector<ExpertStack> stacks_to_save(const LoadPlan& plan);
void write_stack(CheckpointWriter& writer, const ExpertFormat& format, const ExpertStack& stack,
                 ModuleReader& reader);

}  // namespace kbit
