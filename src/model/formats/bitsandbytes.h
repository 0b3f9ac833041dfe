// The tensors that bitsandbytes saves for a quantized module: finding, reading and writing them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "formats/checkpoint_writer.h"
#include "model/formats/tensor_claims.h"
#include "nn/spec.h"
#include "quant/double_quant.h"

namespace kbit {

/// A module that is quantized in its checkpoint, checked but not yet read.
struct StoredQuantized {
  Storage storage;
  StoredTensor codes;
  /// float32, or uint8 if nested.
  StoredTensor scales;

  // For 4 bits.
  int block_size = 64;
  /// The type of the weights that were quantized.
  DType dtype = DType::float16;
  bool nested = false;
  StoredTensor group_scales;
  StoredTensor nested_map;
  float offset = 0;

  // For int8.
  quant::Int8Order order = quant::Int8Order::rows;
};

/// A 4-bit matrix with the form that its scales are saved in.
struct FourBitModule {
  /// With double quantization, the matrix's scales are the dequantized `nested` ones.
  quant::FourBitMatrix matrix;
  std::optional<quant::NestedScales> nested;
};

bool has_quantized_modules(const TensorIndex& tensors);
/// Gives nothing if the module `name` is not quantized.
std::optional<StoredQuantized> claim_quantized(TensorClaims& claims, const std::string& name,
                                               const ModuleSpec& module);

void read_quantized(const StoredQuantized& stored, const ModuleSpec& module, FourBitModule& result);
void read_quantized(const StoredQuantized& stored, const ModuleSpec& module,
                    quant::Int8Matrix& result);

/// `dtype` is the type of the weights that were quantized, and `quant_storage` that of the codes.
void write_quantized(CheckpointWriter& writer, const std::string& name, const FourBitModule& module,
                     DType dtype, DType quant_storage);
void write_quantized(CheckpointWriter& writer, const std::string& name,
                     const quant::Int8Matrix& matrix);

/// The bytes of codes and scales on disk, without the code books and settings.
std::uint64_t quantized_bytes(const ModuleSpec& module, Storage storage, int block_size,
                              bool nested);
/// The most header room that a module's tensors take, quantized or not.
size_t module_header_bytes(const std::string& name);

}  // namespace kbit
