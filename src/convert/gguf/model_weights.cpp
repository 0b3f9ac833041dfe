#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/arithmetic.h"
#include "base/progress.h"
#include "convert/calibration/calibrator.h"
#include "convert/gguf/weights.h"

namespace kbit {
namespace {

std::vector<std::pair<std::string, std::vector<float>>> rope_tensors(const DecoderSpec& spec) {
  if (spec.ropes.empty()) return {};
  RopeSpec rope = spec.ropes.front();
  if (const auto* scaling = std::get_if<LongRopeScaling>(&rope.scaling)) {
    return {{"rope_factors_long.weight", scaling->long_factors},
            {"rope_factors_short.weight", scaling->short_factors}};
  }
  if (!std::holds_alternative<Llama3Scaling>(rope.scaling)) return {};
  const std::vector<float> slowed = rope_frequencies(rope);
  std::vector<float> divisors = rope_frequencies({rope.dims, rope.theta});
  for (size_t i = 0; i < divisors.size(); ++i) divisors[i] /= slowed[i];
  return {{"rope_freqs.weight", divisors}};
}

/// Dithers all values but each block's absmax, which sets the block's scale.
void dither_q8_0(std::span<float> values, const quant::Dither& dither, std::int64_t first) {
  const size_t size = gguf::block_size(gguf::Type::q8_0);
  for (; !values.empty(); values = values.subspan(size)) {
    float peak = 0;
    for (const float value : values.first(size)) peak = std::max(peak, std::fabs(value));
    const float step = through_float16(peak / 127);
    for (float& value : values.first(size)) {
      const float moved = value + step * dither.at(first++);
      if (std::fabs(value) < peak && std::fabs(moved) < peak) value = moved;
    }
  }
}

/// `first` is the number of the first value in its matrix.
void encode_with_dither(gguf::Type type, std::span<float> values, const quant::Dither& dither,
                        std::int64_t first, std::byte* out) {
  if (dither.amplitude != 0 && type == gguf::Type::q8_0) dither_q8_0(values, dither, first);
  if (type == gguf::Type::f16) quant::dither_floats(values, DType::float16, dither, first);
  if (type == gguf::Type::bf16) quant::dither_floats(values, DType::bfloat16, dither, first);
  gguf::encode(type, values, out);
}

/// A row's squared error, and what is left of it in the outputs on the calibration data.
struct RowError {
  double plain = 0;
  double uncancelled = 0;
};

/// Each block first chooses its scales, and so its levels. Rounding to those then uses error
/// feedback.
void encode_with_feedback(gguf::Type type, const cpu::Gptq& feedback, std::span<float> rows,
                          std::byte* out, RowError* errors) {
  const size_t cols = feedback.importance().size();
  std::vector<gguf::GroupGrid> grids(rows.size() / gguf::kGroupGridValues);
  const auto encode_all = [&](std::span<float> values, const gguf::Calibration& calibration) {
    for (size_t first = 0; first < values.size(); first += cols) {
      gguf::Calibration own = calibration.from(first);
      own.importance = feedback.importance().data();
      gguf::encode(type, values.subspan(first, cols), out + gguf::bytes_of(type, first), own);
    }
  };
  std::vector<float> targets(rows.begin(), rows.end());
  encode_all(targets, {.grids = grids.data()});
  std::ranges::copy(rows, targets.begin());
  feedback.compensate(targets,
                      [&](std::int64_t col, std::span<const float> values, float* rounded) {
                        const double cost = feedback.importance()[col] * feedback.cost_scale();
                        for (size_t row = 0; row < values.size(); ++row) {
                          const size_t i = row * cols + col;
                          rounded[row] = grids[i / gguf::kGroupGridValues].nearest(values[row]);
                          errors[row].plain += std::pow(rounded[row] - rows[i], 2);
                          errors[row].uncancelled += cost * std::pow(rounded[row] - values[row], 2);
                        }
                      });
  encode_all(rows, {.targets = targets.data()});
}

double uncancelled_fraction(std::span<const RowError> errors) {
  RowError sum;
  for (const RowError& row : errors)
    sum = {sum.plain + row.plain, sum.uncancelled + row.uncancelled};
  return sum.plain > 0 ? sum.uncancelled / sum.plain : 1;
}

/// Quantizes rows of a module, after folding in what llama.cpp does not apply itself: the norm's
/// weight offset, the query scale and the LM head's row normalization.
struct RowEncoder {
  void operator()(std::int64_t first, std::span<float> rows, std::byte* out,
                  RowError* errors) const {
    const bool is_changed = offset != 0 || slice.factor != 1 || normalize_rows;
    std::vector<float> factors(is_changed ? rows.size() / cols : 0);
    for (size_t i = 0; i < factors.size(); ++i) {
      const std::span<float> row = rows.subspan(i * cols, cols);
      factors[i] = slice.factor_of(first + i);
      if (normalize_rows) {
        const double squares = std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
        factors[i] = static_cast<float>(1 / std::max(std::sqrt(squares), 1e-12));
      }
      for (float& value : row) value = (value + offset) * factors[i];
    }
    if (feedback != nullptr) {
      encode_with_feedback(type, *feedback, rows, out, errors);
    } else {
      encode_with_dither(type, rows, dither, first * cols, out);
    }
    for (size_t i = 0; i < factors.size(); ++i) {
      for (float& value : rows.subspan(i * cols, cols)) value = value / factors[i] - offset;
    }
  }

  const GgufSlice& slice;
  gguf::Type type;
  std::int64_t cols;
  float offset;
  bool normalize_rows;
  /// The error feedback of calibration, or null.
  const cpu::Gptq* feedback;
  quant::Dither dither;
};

/// Prepares `matrix` so that its LoRA update survives the type's rounding. A 16-bit base lies on
/// its type's own grid, which calls for dither. A quantized base lies on another grid than GGUF's.
quant::Dither keep_update(MergedMatrix& matrix, gguf::Type type) {
  const auto round_trip = [type](std::int64_t first, std::span<float> values,
                                 const quant::Dither& dither) {
    std::vector<std::byte> blocks(gguf::bytes_of(type, std::ssize(values)));
    encode_with_dither(type, values, dither, first, blocks.data());
  };
  if (type == gguf::Type::f16 || type == gguf::Type::bf16) return matrix.choose_dither(round_trip);
  if (type == gguf::Type::f32) return {};
  const auto [base, merged] = matrix.sample_update();
  if (type == gguf::Type::q8_0) return quant::dither_for_small_update(base, merged, round_trip);
  matrix.set_update_gain(quant::choose_update_gain(base, merged, round_trip));
  return {};
}

void write_gguf_bias(gguf::Writer& writer, std::vector<float> bias, const GgufModule& module) {
  const GgufSlice& slice = module.slices.front();
  for (size_t row = 0; row < bias.size(); ++row) bias[row] *= slice.factor_of(row);
  const auto bytes =
      std::as_writable_bytes(std::span(bias).subspan(slice.first_row, module.spec.biases()));
  slice.reorder(bytes, sizeof(float));
  writer.write(bytes);
}

}  // namespace

GgufModel::GgufModel(const LoadPlan& plan, const GgufArchitecture& architecture,
                     const GgufFileType& type)
    : spec_(plan.spec), layout_(gguf_layout(plan, architecture)) {
  for (auto& [name, values] : rope_tensors(spec_)) {
    add({name, gguf::Type::f32, {std::ssize(values)}});
    rope_divisors_.push_back(std::move(values));
  }
  const ModuleName head =
      layout_.back().spec.id.name == ModuleName::head ? ModuleName::head : ModuleName::embedding;
  for (const GgufModule& module : layout_) {
    types_.push_back(type.type_of(module.spec, spec_, module.spec.id.name == head));
    add({module.name + ".weight", types_.back(), module.shape()});
    if (module.spec.has_bias) add({module.name + ".bias", gguf::Type::f32, {module.spec.biases()}});
  }
}

std::vector<ModuleId> GgufModel::quantized_matrices() const {
  std::vector<ModuleId> ids;
  for (size_t i = 0; i < layout_.size(); ++i) {
    if (layout_[i].spec.kind != ModuleKind::linear || gguf::block_size(types_[i]) == 1) continue;
    for (const GgufSlice& slice : layout_[i].slices) ids.push_back(slice.module);
  }
  return ids;
}

MergeMetrics GgufModel::write(gguf::Writer& writer, Merger& merger) const {
  Progress progress("exporting", writer.bytes(), Progress::Unit::bytes);
  for (const std::vector<float>& values : rope_divisors_)
    writer.write(std::as_bytes(std::span(values)));

  MergeMetrics metrics;
  std::optional<MergedMatrix> matrix;
  gguf::Type matrix_type{};
  quant::Dither dither;
  const cpu::Gptq* feedback = nullptr;
  std::vector<std::byte> band;
  for (size_t i = 0; i < layout_.size(); ++i) {
    const ModuleSpec& spec = layout_[i].spec;
    const size_t row_bytes = gguf::bytes_of(types_[i], spec.cols);
    for (const GgufSlice& slice : layout_[i].slices) {
      if (!matrix || matrix->spec().id != slice.module || types_[i] != matrix_type) {
        matrix_type = types_[i];
        // The calibrator reads through the merger too.
        matrix.reset();
        const bool is_calibrated = calibrator_ != nullptr && gguf::block_size(types_[i]) > 1;
        feedback = is_calibrated ? calibrator_->feedback_for(slice.module) : nullptr;
        matrix.emplace(merger, slice.module);
        dither = feedback != nullptr ? quant::Dither() : keep_update(*matrix, types_[i]);
      }
      const RowEncoder encode{
          slice,
          types_[i],
          spec.cols,
          spec.kind == ModuleKind::norm ? spec_.norm.weight_offset_of(spec.id.name) : 0,
          spec.id.name == ModuleName::head && spec_.head.normalize_rows,
          feedback,
          dither};
      const std::int64_t piece = feedback != nullptr ? cpu::Gptq::kRows : 1;
      const std::int64_t least = feedback != nullptr ? piece * calibrator_->pool().size() : 1;
      const std::int64_t step =
          round_up(std::max(least, divide_up(WeightSource::kBandWeights, spec.cols)),
                   std::max(1, slice.head_dim));
      const std::int64_t end = slice.first_row + slice.rows;
      for (std::int64_t start = slice.first_row; start < end; start += step) {
        const std::int64_t count = std::min(step, end - start);
        band.resize(count * row_bytes);
        std::vector<RowError> errors(count);
        const auto store = [&](std::int64_t first, std::span<float> rows) {
          encode(first, rows, &band[(first - start) * row_bytes], &errors[first - start]);
        };
        MergeMetrics part = matrix->stream(start, count, store, piece);
        part.uncancelled_error *= uncancelled_fraction(errors);
        metrics += part;
        slice.reorder(band, row_bytes);
        writer.write(band);
        progress.advance(band.size());
      }
    }
    if (spec.has_bias)
      write_gguf_bias(writer, merger.bias(layout_[i].slices.front().module), layout_[i]);
  }
  return metrics;
}

}  // namespace kbit
