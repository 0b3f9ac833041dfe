// transformers' BitsAndBytesConfig, as `quantization_config` in config.json or from the user.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model/config.h"
#include "quant/storage.h"

namespace kbit {

/// How codes and scales are chosen: round-to-nearest, scale search, or GPTQ.
/// All dequantize alike. Stored files and results call this the "encoder".
enum class QuantMethod { plain, search, calibrated };

std::string_view name_of(QuantMethod method);
/// Reads the method that `key` names, which is `plain` if the key is absent.
QuantMethod read_quant_method(const Config& config, const std::string& key);

/// How a model's linear layers are quantized.
struct Quantization {
  Storage storage = Storage::nf4;
  bool double_quant = true;
  int block_size = 64;
  float int8_threshold = 6;
  /// `bnb_4bit_quant_storage`: the dtype that 4-bit codes are labelled with on disk. The bytes are
  /// the same for all.
  DType quant_storage = DType::uint8;
  QuantMethod method = QuantMethod::plain;
  /// Whether some module that is ModuleSpec::is_sensitive is quantized.
  bool includes_sensitive = false;
};

struct QuantConfig {
  /// Absent if neither 4 nor 8 bits are switched on.
  std::optional<Quantization> quantization;
  std::string compute_dtype = "float32";
  /// transformers takes an absent list for the head alone, and any other list as it is.
  std::optional<std::vector<std::string>> skip_modules;
  std::vector<std::string> keep_in_fp32;
};

/// Reads a bitsandbytes checkpoint's config. As in transformers, unknown keys are ignored.
QuantConfig read_quant_config(const Config& config);
/// Reads a user's config, and refuses any other `quant_method`, and every key that is invalid or
/// that kbit would not honour, even if it is unused.
QuantConfig read_users_quant_config(const Config& config);
/// A note on each key that asks for something that does not apply to `storage`.
std::vector<std::string> unused_key_notes(const Config& config, Storage storage);

/// Writes all the keys that transformers writes. `config` must have a quantization.
Json to_json(const QuantConfig& config);

}  // namespace kbit
