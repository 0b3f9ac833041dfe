#include "model/formats/compressed_tensors_writer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <string>
#include <vector>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/strings.h"

namespace kbit {
namespace {

/// A pattern for the module with this path and all that lie within it, under any prefix. vLLM and
/// transformers nest the parts of a multimodal model differently.
std::string pattern_within(std::string_view path) {
  return fmt::format(R"(re:(.*\.)?{}(\..*)?$)", replace_all(path, ".", R"(\.)"));
}

/// Entries are compared with the whole name of a module in the program that loads the checkpoint.
std::vector<std::string> ignore_list(const LoadPlan& plan) {
  const Family& family = *plan.family;
  std::vector<std::string> entries;
  for (const std::string& path : plan.unquantized_paths()) {
    std::vector names{path};
    for (const std::string& other :
         {family.without_wrapper(path), family.experts.current_path(path)}) {
      if (other != path) names.push_back(other);
    }
    for (const std::string& name : names)
      entries.push_back(name.ends_with(".experts") ? pattern_within(name) : name);
  }
  for (const auto& tower : plan.towers) entries.push_back(pattern_within(tower.first));
  if (!plan.mtp.empty()) entries.push_back(pattern_within(family.mtp_path(plan.spec)));
  return entries;
}

Json symmetric_arguments(int bits, const char* type, const char* strategy, bool is_dynamic) {
  return {{"num_bits", bits},
          {"type", type},
          {"symmetric", true},
          {"strategy", strategy},
          {"dynamic", is_dynamic}};
}

}  // namespace

bool write_compressed(CheckpointWriter& writer, const ModulePlan& module,
                      const quant::QuantizedSource& weight) {
  constexpr std::int64_t kRowsAtOnce = 64;
  const bool is_packed = module.storage == Storage::w4a16;
  const std::int64_t rows = weight.rows();
  const std::int64_t cols = weight.cols();
  const std::int64_t groups = weight.scheme().groups(cols);
  if (is_packed) {
    writer.begin({module.name + ".weight_packed", DType::int32, {rows, cols / 8}});
  } else {
    writer.begin({module.name + ".weight", DType::float8_e4m3, {rows, cols}});
  }
  std::vector<float> scales(rows * groups);
  quant::QuantizedRows some;
  weight.for_each_band(kRowsAtOnce, [&](Range band) {
    for (std::int64_t first = band.first; first < band.end(); first += kRowsAtOnce) {
      weight.read({first, std::min(kRowsAtOnce, band.end() - first)}, some);
      // Without offsets, the codes of consecutive rows lie together, as do the scales.
      std::copy_n(some[0].scales, some.rows() * groups, &scales[first * groups]);
      std::uint8_t* codes = some[0].codes;
      const size_t bytes = some.rows() * some.cols() / (is_packed ? 2 : 1);
      for (size_t i = 0; is_packed && i < bytes; ++i)
        codes[i] = static_cast<std::uint8_t>(codes[2 * i] | codes[2 * i + 1] << 4);
      writer.write(std::as_bytes(std::span(codes, bytes)));
    }
  });
  std::vector<std::byte> stored(scales.size() * size_of(module.dtype));
  std::vector<float> rounded = scales;
  round_into(rounded, module.dtype, stored.data());
  // The scales of a checkpoint that another tool wrote may be finer than the model's type.
  const bool fits = rounded == scales;
  writer.begin(
      {module.name + ".weight_scale", fits ? module.dtype : DType::float32, {rows, groups}});
  writer.write(fits ? std::span<const std::byte>(stored) : std::as_bytes(std::span(scales)));
  if (is_packed) {
    writer.begin({module.name + ".weight_shape", DType::int64, {2}});
    const std::array shape{rows, cols};
    writer.write(std::as_bytes(std::span(shape)));
  }
  return std::ranges::all_of(scales, [](float scale) { return std::isfinite(scale); });
}

std::uint64_t compressed_bytes(const ModulePlan& module) {
  const ModuleSpec& spec = module.spec;
  const QuantScheme scheme = scheme_of(module.storage, module.block_size, spec.cols);
  const std::uint64_t row =
      spec.cols * scheme.bits / 8 + scheme.groups(spec.cols) * size_of(module.dtype);
  return spec.rows * row + (module.storage == Storage::w4a16 ? 2 * sizeof(std::int64_t) : 0);
}

Json compressed_tensors_config(const LoadPlan& plan) {
  const Quantization how = plan.quantization.value_or(Quantization());
  const bool is_packed = how.storage == Storage::w4a16;
  const char* format = is_packed ? "pack-quantized" : "float-quantized";
  Json weights = is_packed ? symmetric_arguments(4, "int", "group", false)
                           : symmetric_arguments(8, "float", "channel", false);
  if (is_packed) weights["group_size"] = how.block_size;

  Json groups;
  Json& linear = groups["group_0"] = {
      {"targets", Json::array({"Linear"})}, {"weights", weights}, {"format", format}};
  // vLLM's LM head is not a Linear.
  if (const ModulePlan& head = plan.modules.back(); is_quantized(head.storage))
    linear["targets"].push_back(pattern_within(head.path));
  // vLLM runs FP8 experts only with FP8 activations, which it scales for each token.
  const auto is_fp8_expert = [](const ModulePlan& module) {
    return module.spec.experts > 0 && module.storage == Storage::fp8;
  };
  if (std::ranges::any_of(plan.modules, is_fp8_expert)) {
    groups["group_1"] = {{"targets", Json::array({pattern_within("experts")})},
                         {"weights", weights},
                         {"input_activations", symmetric_arguments(8, "float", "token", true)},
                         {"format", format}};
  }
  Json config{{"quant_method", "compressed-tensors"},
              {"format", format},
              {"quantization_status", "compressed"},
              {"config_groups", groups},
              {"ignore", ignore_list(plan)}};
  if (const auto kept = plan.names_kept_in_fp32(); !kept.empty())
    config["keep_in_fp32_modules"] = kept;
  return config;
}

}  // namespace kbit
