// The tensors that bitsandbytes saves for a quantized module: finding, reading and writing them.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "formats/checkpoint_writer.h"
#include "model/formats/checkpoint_format.h"
#include "nn/spec.h"
#include "quant/double_quant.h"

namespace kbit {

/// A 4-bit matrix with the form that its scales are saved in.
struct FourBitModule {
  /// With double quantization, the matrix's scales are the dequantized `nested` ones.
  quant::FourBitMatrix matrix;
  std::optional<quant::NestedScales> nested;
};

std::shared_ptr<const CheckpointFormat> read_bitsandbytes_format(const Config& config);
/// The format for a checkpoint whose config declares none. bitsandbytes' tensors describe
/// themselves, so they load without it.
std::shared_ptr<const CheckpointFormat> undeclared_bitsandbytes_format();

/// These read a whole matrix in bitsandbytes' own layout. Its StoredType::storage must match.
void read_quantized(const StoredMatrix& stored, FourBitModule& result);
void read_quantized(const StoredMatrix& stored, quant::Int8Matrix& result);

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
