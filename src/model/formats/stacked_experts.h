#pragma once

#include "model/families/families.h"
#include "model/formats/tensor_claims.h"

namespace kbit {

/// transformers can save all the experts of an MoE block as two 3-D tensors. This replaces those by
/// a view of each expert's matrices, under the names that they have when saved separately.
TensorIndex unstack_experts(TensorIndex tensors, const Family& family, const DecoderSpec& spec);

}  // namespace kbit
