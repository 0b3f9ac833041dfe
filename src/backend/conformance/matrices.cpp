// Makes the suite's matrices, in any quantization scheme, from given weights.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <utility>

#include "backend/conformance/checks.h"
#include "base/error.h"

namespace kbit::conformance {
namespace {

/// Rounds up to 11 significant bits.
float with_float16_precision(float value) {
  int exponent = 0;
  const float fraction = std::frexp(value, &exponent);
  return std::ldexp(std::ceil(fraction * 2048) / 2048, exponent);
}

/// Rounds a super-block's scales or offsets away from zero to multiples of one step, and returns
/// that step.
float round_to_steps(std::span<float> values) {
  float largest = 1e-30F;
  for (const float value : values) largest = std::max(largest, std::fabs(value));
  const float step = with_float16_precision(largest / 63);
  for (float& value : values)
    value = std::copysign(std::ceil(std::fabs(value) / step), value) * step;
  return step;
}

void round_to_nearest(const QuantScheme& scheme, std::span<const float> weights,
                      const quant::QuantizedRow& row) {
  const std::span values = std::span(code_values(scheme)).first(size_t{1} << scheme.bits);
  float top = 0;
  for (const float value : values) top = value > top ? value : top;
  const auto size = static_cast<size_t>(scheme.group_size);
  for (size_t first = 0, group = 0; first < weights.size(); first += size, ++group) {
    const auto [low, high] =
        std::ranges::minmax(weights.subspan(first, std::min(size, weights.size() - first)));
    if (scheme.has_offset) {
      // Files with offsets have 16-bit scales.
      row.scales[group] = with_float16_precision((high - low) / top);
      row.offsets[group] = (low + high - row.scales[group] * top) / 2;
    } else {
      // Some quantizers make negative scales.
      row.scales[group] = std::max(high, -low) / (group % 3 == 1 ? -top : top);
    }
  }
  const size_t per_block = kSuperBlock / size;
  for (size_t i = 0; scheme.has_super_blocks && i < weights.size() / kSuperBlock; ++i) {
    row.scale_steps[i] = round_to_steps({row.scales + i * per_block, per_block});
    if (scheme.has_offset)
      row.offset_steps[i] = round_to_steps({row.offsets + i * per_block, per_block});
  }
  // E4M3's codes for NaN are left out.
  std::vector<std::uint8_t> ranked;
  for (size_t code = 0; code < values.size(); ++code) {
    if (!std::isnan(values[code])) ranked.push_back(static_cast<std::uint8_t>(code));
  }
  const auto value_of = [&](std::uint8_t code) { return values[code]; };
  std::ranges::stable_sort(ranked, {}, value_of);
  for (size_t i = 0; i < weights.size(); ++i) {
    const float scale = row.scales[i / size];
    const float rest = weights[i] - (scheme.has_offset ? row.offsets[i / size] : 0);
    const float x = scale != 0 ? rest / scale : 0;
    const auto above =
        std::ranges::lower_bound(ranked.begin() + 1, ranked.end() - 1, x, {}, value_of);
    row.codes[i] = values[*above] - x < x - values[above[-1]] ? *above : above[-1];
  }
}

quant::QuantizedMatrix quantized(const MatrixFormat& format, const Floats& values) {
  std::vector<std::int32_t> order(format.scheme.has_permutation ? format.cols : 0);
  std::iota(order.begin(), order.end(), 0);
  // The order depends on the weights, so that the members of a group differ in it.
  std::ranges::stable_sort(order, {}, [&](std::int32_t col) { return values[col]; });
  quant::QuantizedRows rows;
  rows.reshape(format.scheme, format.rows, format.cols);
  for (std::int64_t row = 0; row < format.rows; ++row) {
    const float* own = &values[row * format.cols];
    Floats weights(own, own + format.cols);
    for (size_t i = 0; i < order.size(); ++i) weights[i] = own[order[i]];
    round_to_nearest(format.scheme, weights, rows[row]);
  }
  return quant::QuantizedMatrix(std::move(rows), std::move(order));
}

}  // namespace

std::shared_ptr<const Matrix> make_matrix(Backend& backend, MatrixFormat format,
                                          const Floats& values) {
  const DType dtype = format.is_quantized() ? DType::float32 : format.dtype;
  const std::vector<std::byte> bytes = as_elements(values, dtype);
  MemorySource source({bytes.data(), dtype, format.rows, format.cols});
  QuantScheme& scheme = format.scheme;
  if (!format.is_quantized()) return backend.pack(format, source);
  if (scheme.codes == Codes::llm_int8) {
    quant::Int8Matrix codes;
    backend.quantize(source, codes);
    return backend.pack(format, codes, 0);
  }
  if (scheme.codes != Codes::nf4 && scheme.codes != Codes::fp4) {
    scheme.group_size = static_cast<int>(std::min<std::int64_t>(scheme.group_size, format.cols));
    scheme.has_super_blocks = scheme.has_super_blocks && format.cols % kSuperBlock == 0;
    return backend.pack(format, quantized(format, values));
  }
  quant::FourBitMatrix codes{.storage = scheme.codes == Codes::nf4 ? Storage::nf4 : Storage::fp4,
                             .block_size = std::max(scheme.group_size, 32)};
  backend.quantize(source, codes);
  // Other quantization methods make negative scales.
  for (size_t i = 1; i < codes.scales.size(); i += 3) codes.scales[i] *= -1;
  scheme = scheme_of(codes.storage, codes.block_size, format.cols);
  return backend.pack(format, quant::FourBitSource(codes));
}

std::vector<NamedScheme> checkpoint_schemes() {
  constexpr Codes kInteger = Codes::integer;
  constexpr int kRow = 1 << 20;
  return {{"Q4_K", {kInteger, 4, 32, true, true}},
          {"Q6_K", {kInteger, 6, 16, false, true}},
          {"W4A16", {kInteger, 4, 128}},
          {"FP8", {Codes::e4m3, 8, kRow}},
          {"Q8_0", {kInteger, 8, 32}},
          {"MXFP4", {Codes::e2m1, 4, 32}},
          {"Q2_K", {kInteger, 2, 16, true, true}},
          {"Q3_K", {kInteger, 3, 16, false, true}},
          {"Q5_0", {kInteger, 5, 32}},
          {"Q5_K", {kInteger, 5, 32, true, true}},
          {"IQ4_XS", {Codes::iq4, 4, 32, false, true}},
          {"NVFP4", {Codes::e2m1, 4, 16}},
          {"AWQ", {kInteger, 4, 128, true}},
          {"GPTQ with desc_act", {kInteger, 4, 64, false, false, true}},
          {"8-bit GPTQ", {kInteger, 8, 128, true}},
          {"W8A8", {kInteger, 8, kRow}},
          {"groups of 8", {kInteger, 4, 8, true}}};
}

QuantScheme checkpoint_scheme(std::string_view name) {
  const std::vector<NamedScheme> schemes = checkpoint_schemes();
  const auto found = std::ranges::find(schemes, name, &NamedScheme::name);
  KBIT_CHECK(found != schemes.end());
  return found->scheme;
}

}  // namespace kbit::conformance
