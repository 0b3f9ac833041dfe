#pragma once

#include "model/families/families.h"
#include "model/formats/tensor_claims.h"

namespace kbit {

/// transformers can save all the experts of a layer as two tensors of three dimensions. Replaces
/// those by a view for each matrix, under the name that it has in the other layout.
TensorIndex unstack_experts(TensorIndex tensors, const Family& family, const DecoderSpec& spec);

}  // namespace kbit
