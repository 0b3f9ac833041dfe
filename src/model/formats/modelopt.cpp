#include "model/formats/modelopt.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/strings.h"
#include "model/formats/layouts/row_major.h"
#include "model/formats/layouts/scales.h"
#include "model/formats/module_patterns.h"
#include "model/loading/plan.h"

namespace kbit {
namespace {

struct ModelOptAlgorithm {
  std::string_view name;
  RowMajorType type;
};

constexpr auto kModelOptAlgorithms = std::to_array<ModelOptAlgorithm>({
    {"NVFP4", kNvfp4Blocks},
    {"W4A16_NVFP4", kNvfp4Blocks},
    {"FP8", kFp8PerTensor},
    {"FP8_PER_CHANNEL_PER_TOKEN", kFp8PerRow},
    {"FP8_PB_WO", {Codes::e4m3, 8, 128, 128}},
    {"MXFP8", kMxfp8Blocks},
});

/// The place in kModelOptAlgorithms of the config's `quant_algo`.
size_t read_modelopt_algorithm(const Config& config) {
  const std::string name = ascii_lower(config.get<std::string>("quant_algo").value_or(""));
  std::vector<std::string_view> known;
  for (const ModelOptAlgorithm& algorithm : kModelOptAlgorithms) {
    if (ascii_lower(algorithm.name) != name) {
      known.push_back(algorithm.name);
      continue;
    }
    const int width = algorithm.type.block_cols;
    if (width != RowMajorType::kWhole) config.require("group_size", fmt::to_string(width));
    return known.size();
  }
  throw config.unsupported("quant_algo", fmt::format("one of {}", fmt::join(known, ", ")));
}

class ModelOptFormat final : public CheckpointFormat {
 public:
  explicit ModelOptFormat(const Config& config) {
    ignored_.add_list(config, "ignore");
    ignored_.add_list(config, "exclude_modules");
    // Without an algorithm, only the KV cache has scales.
    if (!config.has("quant_algo")) return;
    if (config.get<std::string>("quant_algo") != "MIXED_PRECISION") {
      algorithm_ = read_modelopt_algorithm(config);
      return;
    }
    const Config layers = config.section("quantized_layers");
    for (const std::string& key : layers.keys())
      by_module_.add(key, read_modelopt_algorithm(layers.section(key)));
  }

  std::string name() const override { return "modelopt"; }

  std::span<const std::string_view> marker_suffixes() const override {
    static constexpr std::array<std::string_view, 1> kMarkers{".weight_scale"};
    return kMarkers;
  }

  std::optional<StoredType> declared_type(const ModulePlan& module) const override {
    if (!is_usually_quantized(module) || ignored_.matches(module)) return std::nullopt;
    const std::optional<size_t> algorithm = algorithm_ ? algorithm_ : by_module_.find(module);
    if (!algorithm) return std::nullopt;
    return kModelOptAlgorithms[*algorithm].type.stored_type(module.spec.cols);
  }

  std::shared_ptr<const StoredMatrix> claim(TensorClaims& claims, const std::string& prefix,
                                            const ModulePlan& module) const override {
    const std::int64_t rows = module.spec.rows;
    const std::int64_t cols = module.spec.cols;
    const bool is_fp4 = claims.claim(prefix + ".weight").dtype == DType::uint8;
    const RowMajorType type =
        is_fp4 ? kNvfp4Blocks : fp8_type_of(claims.claim(prefix + ".weight_scale"), rows, cols);
    return make_row_major(
        type, type.stored_type(cols), rows, cols,
        {.codes = claims.claim(prefix + ".weight", is_fp4 ? DType::uint8 : DType::float8_e4m3,
                               {rows, is_fp4 ? divide_up(cols, 2) : cols}),
         .scales = type.claim_scales(claims, prefix + ".weight_scale", rows, cols),
         .factor = is_fp4 ? claim_global_scale(claims, prefix + ".weight_scale_2") : 1});
  }

  void normalize(TensorIndex& tensors, const Family& /*family*/,
                 const DecoderSpec& /*spec*/) const override {
    drop_activation_scales(tensors);
  }

 private:
  static RowMajorType fp8_type_of(const StoredTensor& scales, std::int64_t rows,
                                  std::int64_t cols) {
    for (const ModelOptAlgorithm& algorithm : kModelOptAlgorithms) {
      if (algorithm.type.bits == 8 && algorithm.type.fits_scales(scales, rows, cols))
        return algorithm.type;
    }
    return kFp8PerTensor;
  }

  /// Places in kModelOptAlgorithms: one for the whole model, or else one for each module.
  std::optional<size_t> algorithm_;
  ModulePatterns by_module_;
  ModulePatterns ignored_;
};

}  // namespace

std::shared_ptr<const CheckpointFormat> read_modelopt_format(const Config& config) {
  // hf_quant_config.json has the settings one level down.
  return std::make_shared<ModelOptFormat>(
      config.has("quantization") ? config.section("quantization") : config);
}

}  // namespace kbit
