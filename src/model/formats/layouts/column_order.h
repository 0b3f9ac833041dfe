// Activation ordering, which GPTQ calls `desc_act`. The columns stay in place, and a tensor `g_idx`
// gives the group of each. A stable sort of the columns by it makes every group contiguous.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "model/formats/tensor_claims.h"

namespace kbit {

/// Claims the `g_idx` tensor `name`, and gives the columns in the order of their groups. The result
/// is empty if there is no such tensor, or if the groups are contiguous already.
std::vector<std::int32_t> claim_column_order(TensorClaims& claims, const std::string& name,
                                             std::int64_t cols, int group_size);

/// Puts the codes of consecutive rows into that order, unless it is empty.
void sort_columns(std::span<const std::int32_t> order, std::int64_t rows, std::uint8_t* codes);

}  // namespace kbit
