// Unpacks the blocks of GGUF's quantized types into codes, scales and offsets.
#pragma once

#include <memory>

#include "formats/gguf/reader.h"
#include "quant/quantized_source.h"
#include "quant/scheme.h"

namespace kbit::gguf {

/// `type` must be quantized.
QuantScheme scheme_of(Type type);

/// Returns a quantized tensor as a matrix whose columns are its last dimension, and whose rows are
/// all the others. `tensor` may be a copy that was cut down to some rows, such as one expert's.
/// Reading rows throws an Error that names the tensor if a scale is not finite.
std::shared_ptr<const quant::QuantizedSource> quantized_source(const MappedTensor& tensor);

}  // namespace kbit::gguf
