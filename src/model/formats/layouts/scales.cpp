#include "model/formats/layouts/scales.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <vector>

#include "base/error.h"
#include "quant/scheme.h"

namespace kbit {
namespace {

constexpr auto kActivationScales = std::to_array<std::string_view>({".input_scale",
                                                                    ".input_global_scale",
                                                                    ".input_zero_point",
                                                                    ".output_scale",
                                                                    ".output_global_scale",
                                                                    ".output_zero_point",
                                                                    "activation_scale",
                                                                    ".q_scale",
                                                                    ".k_scale",
                                                                    ".v_scale",
                                                                    ".kv_scale",
                                                                    ".prob_scale",
                                                                    ".q_global_scale",
                                                                    ".k_global_scale",
                                                                    ".v_global_scale",
                                                                    ".q_zero_point",
                                                                    ".k_zero_point",
                                                                    ".v_zero_point",
                                                                    ".k_proj.k_bias",
                                                                    ".v_proj.v_bias"});

/// The byte 255, which is NaN, gives infinity.
float from_e8m0(std::uint32_t exponent) {
  return std::bit_cast<float>(std::max(exponent << 23, 1U << 22));
}

}  // namespace

Error damaged_tensor(const StoredTensor& tensor, std::string_view what) {
  return error("tensor {} in {} holds {}", tensor.name, tensor.path.string(), what)
      .cure("fetch the model again, or quantize it again");
}

void read_scales(const StoredTensor& tensor, Range elements, float* scales) {
  const std::byte* first = tensor.bytes.data() + elements.first * size_of(tensor.dtype);
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(first);
  if (is_weight_type(tensor.dtype)) {
    convert(first, tensor.dtype, scales, DType::float32, elements.count);
  } else if (tensor.dtype == DType::float8_e4m3) {
    const std::array<float, 256>& values = code_values({.codes = Codes::e4m3, .bits = 8});
    for (std::int64_t i = 0; i < elements.count; ++i) scales[i] = values[bytes[i]];
  } else {
    for (std::int64_t i = 0; i < elements.count; ++i) scales[i] = from_e8m0(bytes[i]);
  }
  int faults = 0;
  for (std::int64_t i = 0; i < elements.count; ++i) faults += std::isfinite(scales[i]) ? 0 : 1;
  if (faults > 0) throw damaged_tensor(tensor, "a scale that is NaN or infinite");
}

float claim_global_scale(TensorClaims& claims, const std::string& name) {
  const bool is_scalar = claims.claim(name).shape.empty();
  const StoredTensor& tensor =
      claims.claim_weight(name, std::vector<std::int64_t>(is_scalar ? 0 : 1, 1));
  float scale = 0;
  read_scales(tensor, {0, 1}, &scale);
  tensor.file->release(tensor.bytes);
  if (!std::isnormal(scale) || scale < 0)
    throw damaged_tensor(tensor, fmt::format("the global scale {}", scale));
  return scale;
}

bool is_all_zero(const StoredTensor& tensor) {
  std::vector<std::uint8_t> bytes(tensor.bytes.size());
  tensor.file->copy(tensor.bytes, bytes.data());
  return std::ranges::count(bytes, 0) == std::ssize(bytes);
}

void drop_activation_scales(TensorIndex& tensors) {
  std::erase_if(tensors, [](const auto& entry) {
    return std::ranges::any_of(
        kActivationScales, [&](std::string_view suffix) { return entry.first.ends_with(suffix); });
  });
}

}  // namespace kbit
