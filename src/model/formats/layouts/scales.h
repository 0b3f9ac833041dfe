// The scales of quantized safetensors checkpoints.
#pragma once

#include <string>
#include <string_view>

#include "base/range.h"
#include "kbit/error.h"
#include "model/formats/tensor_claims.h"

namespace kbit {

/// The error for a tensor that holds `what`, which no quantizer writes.
Error damaged_tensor(const StoredTensor& tensor, std::string_view what);

/// Reads some elements of a tensor of a weight type, of E4M3, or of E8M0. A uint8 is taken for an
/// E8M0, in which the byte e means 2^(e - 127). Throws if a scale is not finite.
void read_scales(const StoredTensor& tensor, Range elements, float* scales);

/// Claims and reads the one positive number that scales a whole matrix.
float claim_global_scale(TensorClaims& claims, const std::string& name);

/// Whether every byte of a tensor is zero.
bool is_all_zero(const StoredTensor& tensor);

/// Drops the scales and zero points with which other engines round activations and the KV cache.
void drop_activation_scales(TensorIndex& tensors);

}  // namespace kbit
