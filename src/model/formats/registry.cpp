// The quantized checkpoint formats that kbit reads, by the `quant_method` that names them.
#include <array>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/strings.h"
#include "model/formats/auto_round.h"
#include "model/formats/awq.h"
#include "model/formats/bitsandbytes.h"
#include "model/formats/checkpoint_format.h"
#include "model/formats/compressed_tensors.h"
#include "model/formats/fp8.h"
#include "model/formats/gguf.h"
#include "model/formats/gptq.h"
#include "model/formats/modelopt.h"
#include "model/formats/mxfp4.h"

namespace kbit {
namespace {

struct FormatEntry {
  std::string_view quant_method;
  /// Takes `quantization_config`, or the whole of `side_file`. Gives null if that switches
  /// quantization off.
  std::shared_ptr<const CheckpointFormat> (*read)(const Config& config);
  /// The file that older checkpoints have in place of `quantization_config`, if any.
  std::string_view side_file;
};

constexpr auto kCheckpointFormats = std::to_array<FormatEntry>({
    {"bitsandbytes", read_bitsandbytes_format},
    {"compressed-tensors", read_compressed_tensors_format},
    {"gptq", read_gptq_format, "quantize_config.json"},
    {"awq", read_awq_format, "quant_config.json"},
    {"auto-round", read_auto_round_format},
    {"fp8", read_fp8_format},
    {"mxfp8", read_fp8_format},
    {"mxfp4", read_mxfp4_format},
    {"modelopt", read_modelopt_format, "hf_quant_config.json"},
});

std::shared_ptr<const CheckpointFormat> read_format(const Config& config,
                                                    std::string_view default_method) {
  const std::string given =
      config.get<std::string>("quant_method").value_or(std::string(default_method));
  std::string method = ascii_lower(given);
  // These two may have a suffix, as in bitsandbytes_4bit and modelopt_fp4.
  for (const char* stem : {"bitsandbytes", "modelopt"}) {
    if (method.starts_with(stem)) method = stem;
  }
  std::vector<std::string_view> known;
  for (const FormatEntry& entry : kCheckpointFormats) {
    if (entry.quant_method == method) return entry.read(config);
    known.push_back(entry.quant_method);
  }
  throw error("{} asks for the quantization method '{}', and kbit reads only {}", config.origin(),
              given, fmt::join(known, ", "))
      .cure("use the unquantized model, which kbit quantizes as it loads, or one in those formats");
}

}  // namespace

std::shared_ptr<const CheckpointFormat> find_checkpoint_format(const Config& config,
                                                               const Repository* repository) {
  if (repository != nullptr && repository->is_gguf()) return read_gguf_format(repository->gguf());
  for (const Config& part : {config, config.section("text_config")}) {
    for (const char* key : kQuantizationKeys) {
      if (!part.has(key)) continue;
      // Some releases of bitsandbytes and of ModelOpt do not name themselves.
      const Config settings = part.section(key);
      return read_format(settings, settings.has("quant_algo") ? "modelopt" : "bitsandbytes");
    }
  }
  if (repository == nullptr) return nullptr;
  for (const FormatEntry& entry : kCheckpointFormats) {
    const std::string file(entry.side_file);
    if (!file.empty() && repository->has(file))
      return read_format(Config::read(repository->require(file)), entry.quant_method);
  }
  return nullptr;
}

}  // namespace kbit
