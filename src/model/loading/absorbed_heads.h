// Packs MLA's up projection a second time, head by head, for nn/absorbed_projection.h.
//
// The value rows keep their format. The key rows are transposed, so their quantization blocks would
// lie across the matmul's outputs. They are therefore dequantized, and fast arithmetic may hold
// them in 8 bits.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "model/loading/sharding.h"
#include "nn/parameters.h"

namespace kbit {

/// `matrix` is the packed `slice` of the module, and `pack` packs any other slice of it.
AbsorbedHeads pack_absorbed_heads(
    const ModuleSpec& module, const Slice& slice, const std::shared_ptr<const Matrix>& matrix,
    const std::function<std::shared_ptr<const Matrix>(const Slice&)>& pack, Backend& backend);
/// The memory that those heads take. It is 0 for a module that is not absorbed.
std::uint64_t absorbed_bytes(const ModuleSpec& module, const Slice& slice, const Backend& backend);

}  // namespace kbit
