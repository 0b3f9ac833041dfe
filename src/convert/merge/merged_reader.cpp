#include "convert/merge/merged_reader.h"

#include <algorithm>

#include "base/random.h"
#include "model/loading/host_quantizer.h"

namespace kbit {
namespace {

class MergedSource final : public WeightSource {
 public:
  /// `metrics` may be null.
  MergedSource(Merger& merger, const ModuleSpec& spec, DType dtype, MergeMetrics* metrics)
      : WeightSource(dtype, spec.rows, spec.cols), matrix_(merger, spec.id), metrics_(metrics) {
    if (dtype == DType::float32) return;
    dither_ = matrix_.choose_dither(
        [dtype](std::int64_t first, std::span<float> values, const quant::Dither& tried) {
          std::vector<std::byte> stored(values.size() * size_of(dtype));
          quant::dither_floats(values, dtype, tried, first);
          round_into(values, dtype, stored.data());
        });
  }

  HostMatrix read(std::int64_t first_row, std::int64_t count) override {
    const size_t row_bytes = cols() * size_of(dtype());
    band_.resize(count * row_bytes);
    const MergeMetrics metrics =
        matrix_.stream(first_row, count, [&](std::int64_t first, std::span<float> values) {
          quant::dither_floats(values, dtype(), dither_, first * cols());
          round_into(values, dtype(), &band_[(first - first_row) * row_bytes]);
        });
    if (metrics_ != nullptr) *metrics_ += metrics;
    return {band_.data(), dtype(), count, cols()};
  }

 private:
  MergedMatrix matrix_;
  quant::Dither dither_;
  MergeMetrics* metrics_;
  std::vector<std::byte> band_;
};

/// The module's plan without its stored codes, so that it is quantized again.
ModulePlan without_codes(ModulePlan module) {
  module.quantized.reset();
  module.has_merged_update = true;
  // Without calibration data, the scale search comes nearest to a calibrated base.
  if (module.method == QuantMethod::calibrated) module.method = QuantMethod::search;
  return module;
}

}  // namespace

std::unique_ptr<WeightSource> MergedReader::weight(const ModulePlan& module) {
  if (is_quantized(module.storage))
    return std::make_unique<MergedSource>(merger_, module.spec, DType::float32, nullptr);
  return std::make_unique<MergedSource>(merger_, module.spec, module.dtype, &metrics_);
}

std::unique_ptr<WeightSource> MergedReader::stored_weight(const ModulePlan& module) {
  if (module.transposed) return std::make_unique<TransposedSource>(weight(module));
  return weight(module);
}

std::unique_ptr<WeightSource> MergedReader::bias(const ModulePlan& module) {
  std::vector<float> values = merger_.bias(module.spec.id, module.bias_dtype);
  bias_.resize(values.size() * size_of(module.bias_dtype));
  round_into(values, module.bias_dtype, bias_.data());
  return std::make_unique<MemorySource>(
      HostMatrix{bias_.data(), module.bias_dtype, 1, std::ssize(values)});
}

bool MergedReader::has_grid_of_base(const ModulePlan& module) const {
  const ModulePlan& base = merger_.module(module.spec.id);
  return base.storage == module.storage && base.format.scheme == module.format.scheme;
}

bool MergedReader::keeps_codes(const ModulePlan& module) const {
  return !merger_.updates().changes_weight(module.spec.id) && has_grid_of_base(module);
}

const FourBitModule& MergedReader::requantize(const ModulePlan& module) {
  const ModulePlan& base = merger_.module(module.spec.id);
  if (has_grid_of_base(module) &&
      quantize_with_scales_of(unchanged_.four_bits(base), *weight(module), pool(), on_base_grid_)) {
    return on_base_grid_;
  }
  return ModuleReader::four_bits(without_codes(module));
}

SharedQuantized MergedReader::quantized(const ModulePlan& module) {
  if (!is_symmetric(module.storage)) return ModuleReader::quantized(module);
  const ModulePlan& base = merger_.module(module.spec.id);
  if (keeps_codes(module)) return unchanged_.quantized(base);
  SharedQuantized result;
  if (has_grid_of_base(module))
    result = quantize_with_scales_of(*unchanged_.quantized(base), module, *weight(module), pool());
  if (!result) result = ModuleReader::quantized(without_codes(module));
  measure(module, [&](std::int64_t first, std::span<float> rows) {
    result->dequantize({first, std::ssize(rows) / module.spec.cols}, rows.data());
  });
  return result;
}

const FourBitModule& MergedReader::four_bits(const ModulePlan& module) {
  if (keeps_codes(module)) return unchanged_.four_bits(merger_.module(module.spec.id));
  const FourBitModule& result = requantize(module);
  measure(module, [&](std::int64_t first, std::span<float> rows) {
    quant::dequantize(result.matrix, first * module.spec.cols, rows);
  });
  return result;
}

const quant::Int8Matrix& MergedReader::int8(const ModulePlan& module) {
  if (keeps_codes(module)) return unchanged_.int8(merger_.module(module.spec.id));
  const quant::Int8Matrix& result = ModuleReader::int8(without_codes(module));
  measure(module, [&](std::int64_t first, std::span<float> rows) {
    quant::dequantize_rows(result, first, rows);
  });
  return result;
}

void MergedReader::measure(const ModulePlan& module, const MergedMatrix::Store& decode) {
  MergedMatrix matrix(merger_, module.spec.id);
  const std::int64_t rows = module.spec.rows;
  const std::int64_t step =
      std::max<std::int64_t>(1, WeightSource::kBandWeights / module.spec.cols);
  for (std::int64_t first = 0; first < rows; first += step)
    metrics_ += matrix.stream(first, std::min(step, rows - first), decode);
}

double estimate_rounding_drift(Merger& merger, DType dtype) {
  constexpr size_t kModules = 16;
  constexpr std::int64_t kRows = 64;
  std::vector<const ModuleSpec*> adapted;
  for (const ModulePlan& module : merger.plan().modules) {
    if (merger.updates().changes_weight(module.spec.id)) adapted.push_back(&module.spec);
  }
  Random random(0);
  MergeMetrics total;
  for (size_t i = 0; i < std::min(kModules, adapted.size()); ++i) {
    std::swap(adapted[i], adapted[i + random.below(adapted.size() - i)]);
    const ModuleSpec& spec = *adapted[i];
    const std::int64_t rows = std::min(kRows, spec.rows);
    MergeMetrics exact;
    MergeMetrics rounded;
    MergedSource(merger, spec, DType::float32, &exact).read(0, rows);
    MergedSource(merger, spec, dtype, &rounded).read(0, rows);
    const double weight = static_cast<double>(spec.rows) / static_cast<double>(rows);
    total += {.error = weight * (rounded.error - exact.error), .update = weight * exact.update};
  }
  total.error = std::max(total.error, 0.0);
  return total.drift();
}

}  // namespace kbit
