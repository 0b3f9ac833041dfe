// The quantized checkpoint formats that kbit reads, by the `quant_method` that names them.
#include <array>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/strings.h"
#include "model/formats/bitsandbytes.h"
#include "model/formats/checkpoint_format.h"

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
});

std::shared_ptr<const CheckpointFormat> read_format(const Config& config,
                                                    std::string_view default_method) {
  const std::string given =
      config.get<std::string>("quant_method").value_or(std::string(default_method));
  std::string method = ascii_lower(given);
  // transformers also accepts bitsandbytes_4bit and bitsandbytes_8bit.
  if (method.starts_with("bitsandbytes")) method = "bitsandbytes";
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
  for (const Config& part : {config, config.section("text_config")}) {
    for (const char* key : kQuantizationKeys) {
      if (part.has(key)) return read_format(part.section(key), "bitsandbytes");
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
