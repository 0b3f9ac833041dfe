// transformers' BitsAndBytesConfig, as `quantization_config` in config.json or from the user.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model/config.h"
#include "quant/storage.h"

namespace kbit {

/// What chooses 4-bit codes and scales. Decoding is the same for all.
enum class QuantMethod { plain, search, calibrated };

std::string_view name_of(QuantMethod method);
/// The one that `key` names. If it is absent, the plain one.
QuantMethod read_quant_method(const Config& config, const std::string& key);

/// How a model's linear layers are quantized.
struct Quantization {
  Storage storage = Storage::nf4;
  bool double_quant = true;
  int block_size = 64;
  float int8_threshold = 6;
  /// The element type that 4-bit codes are labelled with on disk. The bytes are the same.
  DType quant_storage = DType::uint8;
  QuantMethod method = QuantMethod::plain;
};

struct QuantConfig {
  /// Absent if neither 4 nor 8 bits are switched on.
  std::optional<Quantization> quantization;
  std::string compute_dtype = "float32";
  /// transformers takes an absent list for the head alone, and any other list as it is.
  std::optional<std::vector<std::string>> skip_modules;
  std::vector<std::string> keep_in_fp32;
};

/// Refuses other methods by name. As in transformers, unknown keys mean nothing.
QuantConfig read_quant_config(const Config& config);
/// Also refuses every key that is wrong or that kbit would not honour, whether or not it is used.
QuantConfig read_users_quant_config(const Config& config);
/// A remark on each key that asks for something, but does not apply to `storage`.
std::vector<std::string> unused_key_notes(const Config& config, Storage storage);

/// With all the keys that transformers writes. There must be a quantization.
Json to_json(const QuantConfig& config);

}  // namespace kbit
