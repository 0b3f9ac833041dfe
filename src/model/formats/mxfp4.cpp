#include "model/formats/mxfp4.h"

#include <array>
#include <string>

#include "model/formats/layouts/row_major.h"
#include "model/formats/module_patterns.h"
#include "model/formats/stacked_experts.h"

namespace kbit {
namespace {

class Mxfp4Format final : public CheckpointFormat {
 public:
  explicit Mxfp4Format(const Config& config) {
    ignored_.add_list(config, "modules_to_not_convert");
  }

  std::string name() const override { return "mxfp4"; }

  std::span<const std::string_view> marker_suffixes() const override { return kMarkers; }

  std::optional<StoredType> declared_type(const ModulePlan& module) const override {
    if (module.spec.experts == 0 || ignored_.matches(module)) return std::nullopt;
    return kMxfp4Blocks.stored_type(module.spec.cols);
  }

  std::shared_ptr<const StoredMatrix> claim(TensorClaims& claims, const std::string& prefix,
                                            const ModulePlan& module) const override {
    const ModuleSpec& spec = module.spec;
    const std::int64_t blocks = divide_up(spec.cols, 32);
    return make_row_major(
        kMxfp4Blocks, kMxfp4Blocks.stored_type(spec.cols), spec.rows, spec.cols,
        {.codes = claims.claim(prefix + ".blocks", DType::uint8, {spec.rows, blocks, 16}),
         .scales = kMxfp4Blocks.claim_scales(claims, prefix + ".scales", spec.rows, spec.cols)});
  }

  void normalize(TensorIndex& tensors, const Family& family,
                 const DecoderSpec& spec) const override {
    unstack_quantized_experts(tensors, family, spec,
                              {.codes = {"_blocks", ".blocks"},
                               .scales = {"_scales", ".scales"},
                               .is_never_transposed = true});
  }

 private:
  static constexpr std::array<std::string_view, 1> kMarkers{".blocks"};

  ModulePatterns ignored_;
};

}  // namespace

std::shared_ptr<const CheckpointFormat> read_mxfp4_format(const Config& config) {
  return std::make_shared<Mxfp4Format>(config);
}

}  // namespace kbit
