#include "model/formats/fp8.h"

#include <array>
#include <string>
#include <utility>
#include <vector>

#include "base/strings.h"
#include "model/formats/layouts/row_major.h"
#include "model/formats/layouts/scales.h"
#include "model/formats/module_patterns.h"
#include "model/formats/stacked_experts.h"

namespace kbit {
namespace {

RowMajorType read_fp8_blocks(const Config& config) {
  const bool is_mx = ascii_lower(config.get<std::string>("quant_method").value_or("")) == "mxfp8";
  // transformers takes 128×128 if the key is absent, and other engines take one scale.
  const std::vector<int> block = config.get<std::vector<int>>("weight_block_size")
                                     .value_or(is_mx ? std::vector{1, 32} : std::vector{128, 128});
  if (block.size() != 2 || block[0] < 1 || block[1] < 1)
    throw config.bad_value("weight_block_size", "a list of two positive numbers");
  return {Codes::e4m3, 8, block[0], block[1], false, true};
}

class Fp8Format final : public CheckpointFormat {
 public:
  explicit Fp8Format(const Config& config)
      : blocks_(read_fp8_blocks(config)),
        declared_(config.has("weight_block_size") || blocks_ == kMxfp8Blocks ? blocks_
                                                                             : kFp8PerTensor) {
    config.require("fmt", R"("e4m3")");
    config.require("expert_dtype", R"("fp8")");
    ignored_.add_list(config, "modules_to_not_convert");
    ignored_.add_list(config, "ignored_layers");
  }

  std::string name() const override { return "fp8"; }

  std::span<const std::string_view> marker_suffixes() const override { return kMarkers; }

  std::optional<StoredType> declared_type(const ModulePlan& module) const override {
    if (!is_usually_quantized(module) || ignored_.matches(module)) return std::nullopt;
    return declared_.stored_type(module.spec.cols);
  }

  std::shared_ptr<const StoredMatrix> claim(TensorClaims& claims, const std::string& prefix,
                                            const ModulePlan& module) const override {
    const ModuleSpec& spec = module.spec;
    std::string scales_name = prefix + ".weight_scale_inv";
    if (!claims.has(scales_name)) scales_name = prefix + ".weight_scale";
    const StoredTensor& scales = claims.claim(scales_name);
    // In a stack, one grid of scales covers an expert's gate and up projections together.
    const bool is_stacked = scales.name != scales_name;
    const std::int64_t grid_rows = is_stacked ? spec.group_size * spec.rows : spec.rows;

    const RowMajorType type = type_of(scales, grid_rows, spec.cols);
    return make_row_major(
        type, type.stored_type(spec.cols), spec.rows, spec.cols,
        {.codes = claims.claim(prefix + ".weight", DType::float8_e4m3, {spec.rows, spec.cols}),
         .scales = type.claim_scales(claims, scales_name, grid_rows, spec.cols),
         .first_row = is_stacked ? spec.group_index * spec.rows : 0});
  }

  void normalize(TensorIndex& tensors, const Family& family,
                 const DecoderSpec& spec) const override {
    drop_activation_scales(tensors);
    unstack_quantized_experts(tensors, family, spec,
                              {.codes = {"", ".weight"}, .scales = {"_scale_inv", kMarkers[0]}});
  }

 private:
  /// If no type fits the scales, this gives the declared one, for the error to show.
  RowMajorType type_of(const StoredTensor& scales, std::int64_t rows, std::int64_t cols) const {
    // Where the config has blocks, a grid must be a grid of those.
    if (declared_ == blocks_ && scales.shape.size() == 2) return declared_;
    for (const RowMajorType& type : {declared_, kFp8PerTensor, kFp8PerRow, blocks_}) {
      if (type.fits_scales(scales, rows, cols)) return type;
    }
    return declared_;
  }

  static constexpr std::array<std::string_view, 2> kMarkers{".weight_scale_inv", ".weight_scale"};

  RowMajorType blocks_;
  RowMajorType declared_;
  ModulePatterns ignored_;
};

}  // namespace

std::shared_ptr<const CheckpointFormat> read_fp8_format(const Config& config) {
  return std::make_shared<Fp8Format>(config);
}

}  // namespace kbit
