#include "model/formats/compressed_tensors.h"

#include <algorithm>
#include <array>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "model/formats/layouts/bit_stream.h"
#include "model/formats/layouts/column_order.h"
#include "model/formats/layouts/row_major.h"
#include "model/formats/layouts/scales.h"
#include "model/formats/module_patterns.h"
#include "model/loading/plan.h"

namespace kbit {
namespace {

constexpr auto kCompressedLayouts = std::to_array<std::string_view>(
    {"pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized",
     "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"});

void require_compressed_layout(const Config& config) {
  if (std::ranges::count(kCompressedLayouts, config.get<std::string>("format").value_or("")) == 0)
    throw config.unsupported("format",
                             fmt::format("one of {}", fmt::join(kCompressedLayouts, ", ")));
}

/// What one of `config_groups` says of its modules' weights.
struct CompressedWeights {
  RowMajorType type;
  bool has_global_scale = false;
};

std::pair<int, int> read_block_structure(const Config& weights) {
  // Old releases write it as "128x128".
  std::vector<int> sizes;
  if (weights.has("block_structure") && weights.json()["block_structure"].is_string()) {
    const std::string text = weights.get<std::string>("block_structure").value_or("");
    const size_t cross = text.find('x');
    if (cross != std::string::npos) {
      sizes = {to_number<int>(text.substr(0, cross)).value_or(0),
               to_number<int>(text.substr(cross + 1)).value_or(0)};
    }
  } else {
    sizes = weights.list<int>("block_structure");
  }
  if (sizes.size() != 2 || sizes[0] < 1 || sizes[1] < 1)
    throw weights.bad_value("block_structure", "a list of two positive numbers");
  return {sizes[0], sizes[1]};
}

CompressedWeights read_compressed_weights(const Config& weights) {
  const std::string number = ascii_lower(weights.get<std::string>("type").value_or("int"));
  if (number != "int" && number != "float") throw weights.unsupported("type", "int or float");
  RowMajorType type{.codes = Codes::integer,
                    .bits = weights.get<int>("num_bits").value_or(8),
                    .has_zero_points = !weights.get<bool>("symmetric").value_or(true)};
  if (number == "float") {
    if (type.bits != 4 && type.bits != 8) throw weights.unsupported("num_bits", "4 or 8");
    weights.require("symmetric", "true");
    type.codes = type.bits == 4 ? Codes::e2m1 : Codes::e4m3;
  } else if (type.bits < 2 || type.bits > 8) {
    throw weights.unsupported("num_bits", "2 to 8");
  }

  const std::optional<int> group_size = weights.get<int>("group_size");
  const char* implied = "tensor";
  if (group_size) implied = *group_size > 0 ? "group" : "channel";
  const std::string strategy = ascii_lower(weights.get<std::string>("strategy").value_or(implied));
  if (strategy == "tensor") {
    type.block_rows = RowMajorType::kWhole;
  } else if (strategy == "group" || strategy == "tensor_group") {
    type.block_cols = weights.size("group_size");
    type.has_e8m0_scales = number == "float" && type.block_cols == 32;
  } else if (strategy == "block") {
    std::tie(type.block_rows, type.block_cols) = read_block_structure(weights);
  } else if (strategy != "channel") {
    throw weights.unsupported("strategy", "tensor, channel, group, tensor_group or block");
  }
  return {type, strategy == "tensor_group"};
}

/// The quantization of kbit's own that gives the same scheme, if there is one.
std::optional<Quantization> writable_as(const RowMajorType& type) {
  if (type == kFp8PerRow || type == kFp8PerTensor)
    return Quantization{.storage = Storage::fp8, .double_quant = false};
  if (type != RowMajorType{Codes::integer, 4, 1, type.block_cols} || type.block_cols % 32 != 0)
    return std::nullopt;
  return Quantization{
      .storage = Storage::w4a16, .double_quant = false, .block_size = type.block_cols};
}

/// The type and shape of the tensor that holds a module's codes.
std::pair<DType, std::vector<std::int64_t>> compressed_codes(const RowMajorType& type,
                                                             bool is_packed,
                                                             const ModuleSpec& spec) {
  if (type.codes == Codes::e4m3) return {DType::float8_e4m3, {spec.rows, spec.cols}};
  if (type.codes == Codes::e2m1) return {DType::uint8, {spec.rows, divide_up(spec.cols, 2)}};
  if (!is_packed) return {DType::int8, {spec.rows, spec.cols}};
  return {DType::int32, {spec.rows, packed_words(spec.cols, type.bits)}};
}

/// Gives nothing if the weights are symmetric. Old releases save zeros for those.
std::optional<StoredTensor> claim_zero_points(TensorClaims& claims, const std::string& name,
                                              const RowMajorType& type, const ModuleSpec& spec,
                                              const StoredTensor& scales) {
  if (!type.has_zero_points && !claims.has(name)) return std::nullopt;
  const StoredTensor& zeros = claims.claim(name);
  if (zeros.dtype == DType::int32 && type.codes == Codes::integer && type.block_rows == 1) {
    return claims.claim(
        name, DType::int32,
        {packed_words(spec.rows, type.bits), divide_up(spec.cols, type.block_cols)});
  }
  if (!type.has_zero_points && is_all_zero(zeros)) return std::nullopt;
  if (type.codes != Codes::integer)
    throw damaged_tensor(zeros, "zero points for symmetric floating-point weights");
  return claims.claim(name, DType::int8, scales.shape);
}

class CompressedTensorsFormat final : public CheckpointFormat {
 public:
  explicit CompressedTensorsFormat(const Config& config) : origin_(config.origin()) {
    // These ask for rotations at run time, for sparse storage, and for pruned experts.
    for (const char* key : {"transform_config", "moe_sparsity_config"}) {
      if (!config.section(key).keys().empty()) throw config.unsupported(key, "empty");
    }
    config.section("sparsity_config").require("format", R"("dense")");
    const Config groups = config.section("config_groups");
    for (const std::string& key : groups.keys()) {
      const Config group = groups.section(key);
      if (!group.has("weights")) continue;
      require_compressed_layout(group.has("format") ? group : config);
      add_group(group);
    }
    ignored_.add_list(config, "ignore");
    keep_in_fp32_ = config.list<std::string>("keep_in_fp32_modules");
    const auto like_first = [&](const CompressedWeights& group) {
      return group.type == groups_.front().type;
    };
    if (!groups_.empty() && std::ranges::all_of(groups_, like_first))
      writable_ = writable_as(groups_.front().type);
  }

  std::string name() const override { return "compressed-tensors"; }

  std::span<const std::string_view> marker_suffixes() const override {
    static constexpr std::array<std::string_view, 2> kMarkers{".weight_packed", ".weight_scale"};
    return kMarkers;
  }

  QuantConfig quant_config() const override {
    QuantConfig config = CheckpointFormat::quant_config();
    if (writable_) config.quantization = writable_;
    config.keep_in_fp32 = keep_in_fp32_;
    return config;
  }

  std::optional<StoredType> declared_type(const ModulePlan& module) const override {
    const std::optional<size_t> group = declared_group(module);
    if (!group) return std::nullopt;
    return stored_type(groups_[*group].type, module.spec, false);
  }

  std::shared_ptr<const StoredMatrix> claim(TensorClaims& claims, const std::string& prefix,
                                            const ModulePlan& module) const override {
    const ModuleSpec& spec = module.spec;
    const bool is_packed = claims.has(prefix + ".weight_packed");
    const std::string codes_name = prefix + (is_packed ? ".weight_packed" : ".weight");
    const CompressedWeights& group = group_of(claims, prefix, codes_name, module);
    RowMajorType type = group.type;
    const auto [dtype, shape] = compressed_codes(type, is_packed, spec);
    // Narrow integers that are not packed take a byte each.
    if (dtype == DType::int8) type.bits = 8;
    RowMajorTensors tensors{
        .codes = claims.claim(codes_name, dtype, shape),
        .scales = type.claim_scales(claims, prefix + ".weight_scale", spec.rows, spec.cols)};
    if (claims.has(prefix + ".weight_shape")) claims.claim(prefix + ".weight_shape");
    if (group.has_global_scale)
      tensors.factor = 1 / claim_global_scale(claims, prefix + ".weight_global_scale");
    tensors.zero_points =
        claim_zero_points(claims, prefix + ".weight_zero_point", type, spec, tensors.scales);
    type.has_zero_points = tensors.zero_points.has_value();
    tensors.column_order =
        claim_column_order(claims, prefix + ".weight_g_idx", spec.cols, type.block_cols);
    StoredType stored = stored_type(type, spec, !tensors.column_order.empty());
    return make_row_major(type, std::move(stored), spec.rows, spec.cols, std::move(tensors));
  }

  void normalize(TensorIndex& tensors, const Family& /*family*/,
                 const DecoderSpec& /*spec*/) const override {
    drop_activation_scales(tensors);
    for (const auto& [key, tensor] : tensors) {
      if (tensor.shape.size() != 3 || !key.ends_with("_proj.weight_scale")) continue;
      throw error("tensor {} is for a stack of experts, which kbit does not read in this format",
                  key)
          .cure("use a compressed-tensors checkpoint that has a module for each expert");
    }
  }

 private:
  void add_group(const Config& group) {
    for (const std::string& target : group.list<std::string>("targets")) {
      if (target == "Linear") {
        linear_group_ = groups_.size();
      } else {
        targets_.add(target, groups_.size());
      }
    }
    groups_.push_back(read_compressed_weights(group.section("weights")));
  }

  /// Names and patterns take precedence over the class `Linear`.
  std::optional<size_t> declared_group(const ModulePlan& module) const {
    if (module.spec.is_router || ignored_.matches(module)) return std::nullopt;
    if (const std::optional<size_t> group = targets_.find(module)) return group;
    return linear_group_;
  }

  /// The group that fits a module's tensors. Its `targets` only break ties, since they may be for
  /// the module paths of another release of transformers.
  const CompressedWeights& group_of(TensorClaims& claims, const std::string& prefix,
                                    const std::string& codes_name, const ModulePlan& module) const {
    const ModuleSpec& spec = module.spec;
    const StoredTensor& codes = claims.claim(codes_name);
    const StoredTensor& scales = claims.claim(prefix + ".weight_scale");
    if (groups_.empty()) {
      throw error("{} quantizes no weights, and the checkpoint has the tensor {}", origin_,
                  scales.name)
          .cure("check that the config is the one that these weights were saved with");
    }
    if (groups_.size() == 1) return groups_.front();
    const auto fits = [&](const CompressedWeights& group) {
      return std::pair(codes.dtype, codes.shape) ==
                 compressed_codes(group.type, codes_name.ends_with("packed"), spec) &&
             group.type.fits_scales(scales, spec.rows, spec.cols) &&
             (!group.type.has_zero_points || claims.has(prefix + ".weight_zero_point"));
    };
    const CompressedWeights& declared = groups_[declared_group(module).value_or(0)];
    const auto found = std::ranges::find_if(groups_, fits);
    return fits(declared) || found == groups_.end() ? declared : *found;
  }

  StoredType stored_type(const RowMajorType& type, const ModuleSpec& spec, bool is_permuted) const {
    StoredType stored = type.stored_type(spec.cols);
    if (!writable_ || spec.kind != ModuleKind::linear || is_permuted ||
        spec.cols % stored.scheme.group_size != 0 ||
        stored.scheme != scheme_of(writable_->storage, writable_->block_size, spec.cols)) {
      return stored;
    }
    stored.name = name_of(writable_->storage);
    stored.storage = writable_->storage;
    stored.block_size = writable_->block_size;
    return stored;
  }

  std::string origin_;
  std::vector<CompressedWeights> groups_;
  /// These two give places in `groups_`.
  ModulePatterns targets_;
  std::optional<size_t> linear_group_;
  ModulePatterns ignored_;
  /// kbit records `--keep-in-fp32` here.
  std::vector<std::string> keep_in_fp32_;
  /// Set if all groups are of one type that kbit writes too.
  std::optional<Quantization> writable_;
};

}  // namespace

std::shared_ptr<const CheckpointFormat> read_compressed_tensors_format(const Config& config) {
  return std::make_shared<CompressedTensorsFormat>(config);
}

}  // namespace kbit
