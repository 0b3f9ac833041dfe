#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/arithmetic.h"
#include "base/interrupt.h"
#include "base/progress.h"
#include "convert/calibration/calibrator.h"
#include "convert/gguf/weights.h"
#include "formats/gguf/recode.h"

namespace kbit {
namespace {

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
/// feedback. Blocks are runs of the file's columns, but the feedback works on the module's.
void encode_with_feedback(const GgufTensor& tensor, gguf::Type type, const cpu::Gptq& feedback,
                          std::span<float> rows, std::byte* out, RowError* errors) {
  const size_t cols = feedback.importance().size();
  std::vector<float> importance(feedback.importance().begin(), feedback.importance().end());
  tensor.permute_columns(importance);
  std::vector<size_t> places(cols);
  for (size_t place = 0; place < cols; ++place)
    places[tensor.column_order.empty() ? place : tensor.column_order[place]] = place;

  std::vector<gguf::GroupGrid> grids(rows.size() / gguf::kGroupGridValues);
  const auto encode_all = [&](std::span<float> values, const gguf::Calibration& calibration) {
    tensor.permute_columns(values);
    for (size_t first = 0; first < values.size(); first += cols) {
      gguf::Calibration own = calibration.from(first);
      own.importance = importance.data();
      gguf::encode(type, values.subspan(first, cols), out + gguf::bytes_of(type, first), own);
    }
    tensor.restore_columns(values);
  };
  std::vector<float> targets(rows.begin(), rows.end());
  encode_all(targets, {.grids = grids.data()});
  std::ranges::copy(rows, targets.begin());
  const auto round = [&](std::int64_t col, std::span<const float> values, float* rounded) {
    const double cost = feedback.importance()[col] * feedback.cost_scale();
    for (size_t row = 0; row < values.size(); ++row) {
      rounded[row] =
          grids[(row * cols + places[col]) / gguf::kGroupGridValues].nearest(values[row]);
      errors[row].plain += std::pow(rounded[row] - rows[row * cols + col], 2);
      errors[row].uncancelled += cost * std::pow(rounded[row] - values[row], 2);
    }
  };
  feedback.compensate(targets, round);
  tensor.permute_columns(targets);
  encode_all(rows, {.targets = targets.data()});
}

double uncancelled_fraction(std::span<const RowError> errors) {
  RowError sum;
  for (const RowError& row : errors)
    sum = {sum.plain + row.plain, sum.uncancelled + row.uncancelled};
  return sum.plain > 0 ? sum.uncancelled / sum.plain : 1;
}

/// Transforms and quantizes rows of a module, and leaves in them what the file holds, with the
/// transform undone. `sources` are their numbers in the module.
struct RowEncoder {
  void operator()(std::span<const std::int64_t> sources, std::span<float> rows, std::byte* out,
                  RowError* errors) const {
    if (tensor.negated_exp) {
      std::vector<float> rates(rows.size());
      std::ranges::transform(rows, rates.begin(), [](double value) { return -std::exp(value); });
      quantize(sources, rates, out, errors);
      return;
    }
    const std::int64_t cols = tensor.spec.cols;
    const bool is_changed = tensor.offset != 0 || tensor.factor != 1 || tensor.normalize_rows;
    std::vector<float> factors(is_changed ? sources.size() : 0);
    for (size_t i = 0; i < factors.size(); ++i) {
      const std::span<float> row = rows.subspan(i * cols, cols);
      factors[i] = tensor.factor_of(sources[i]);
      if (tensor.normalize_rows) {
        const double squares = std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
        factors[i] = static_cast<float>(1 / std::max(std::sqrt(squares), 1e-12));
      }
      for (float& value : row) value = (value + tensor.offset) * factors[i];
    }
    quantize(sources, rows, out, errors);
    for (size_t i = 0; i < factors.size(); ++i) {
      for (float& value : rows.subspan(i * cols, cols)) value = value / factors[i] - tensor.offset;
    }
  }

  void quantize(std::span<const std::int64_t> sources, std::span<float> rows, std::byte* out,
                RowError* errors) const {
    const std::int64_t cols = tensor.spec.cols;
    if (feedback != nullptr) {
      encode_with_feedback(tensor, type, *feedback, rows, out, errors);
    } else if (tensor.transposed_rows != 0) {
      std::vector<float> columns = transposed_values({rows.begin(), rows.end()}, sources.size());
      round(columns, sources.front() * cols, out);
      std::ranges::copy(transposed_values(columns, cols), rows.begin());
    } else {
      tensor.permute_columns(rows);
      for (size_t i = 0; i < sources.size(); ++i) {
        round(rows.subspan(i * cols, cols), sources[i] * cols,
              out + gguf::bytes_of(type, i * cols));
      }
      tensor.restore_columns(rows);
    }
  }

  void round(std::span<float> values, std::int64_t first, std::byte* out) const {
    if (!base_blocks.empty()) return gguf::recode(type, values, out, first);
    encode_with_dither(type, values, dither, first, out);
  }

  const GgufTensor& tensor;
  gguf::Type type;
  /// The error feedback of calibration, or null.
  const cpu::Gptq* feedback;
  quant::Dither dither;
  /// Unless empty, the source's blocks in the base's file, whose scales are kept. `out` must then
  /// start as a copy of the rows' own.
  std::span<const std::byte> base_blocks;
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
  // The samples are the module's rows, which need not be whole blocks if it is stored transposed.
  if (type == gguf::Type::f32 || matrix.spec().cols % gguf::block_size(type) != 0) return {};
  const auto [base, merged] = matrix.sample_update();
  if (type == gguf::Type::q8_0) return quant::dither_for_small_update(base, merged, round_trip);
  matrix.set_update_gain(quant::choose_update_gain(base, merged, round_trip));
  return {};
}

/// Error feedback spreads along a row, so it needs the file's rows to be the module's.
bool can_calibrate(const GgufTensor& tensor, gguf::Type type) {
  return tensor.spec.kind == ModuleKind::linear && gguf::block_size(type) > 1 &&
         tensor.transposed_rows == 0;
}

/// Writes one source's part of a tensor in bands, so that memory does not grow with its size.
MergeMetrics write_gguf_rows(gguf::Writer& writer, MergedMatrix& matrix, const RowEncoder& encode,
                             int threads, Progress& progress) {
  const GgufTensor& tensor = encode.tensor;
  const std::int64_t cols = tensor.spec.cols;
  std::int64_t piece = encode.feedback != nullptr ? cpu::Gptq::kRows : 1;
  std::int64_t step = std::max(piece * threads, divide_up(WeightSource::kBandWeights, cols));
  if (tensor.transposed_rows != 0) piece = step = tensor.transposed_rows;
  MergeMetrics metrics;
  std::vector<std::byte> band;
  for (std::int64_t start = 0; start < tensor.spec.rows; start += step) {
    const GgufOrder sources = tensor.source_rows({start, std::min(step, tensor.spec.rows - start)});
    band.resize(gguf::bytes_of(encode.type, std::ssize(sources) * cols));
    if (!encode.base_blocks.empty()) {
      std::copy_n(&encode.base_blocks[gguf::bytes_of(encode.type, start * cols)], band.size(),
                  band.begin());
    }
    std::vector<RowError> errors(sources.size());
    const auto store = [&](std::int64_t first, std::span<float> rows) {
      encode(std::span(sources).subspan(first, rows.size() / cols), rows,
             &band[gguf::bytes_of(encode.type, first * cols)], &errors[first]);
    };
    MergeMetrics part = matrix.stream(sources, store, piece);
    part.uncancelled_error *= uncancelled_fraction(errors);
    metrics += part;
    writer.write(band);
    progress.advance(band.size());
  }
  return metrics;
}

void write_gguf_bias(gguf::Writer& writer, Merger& merger, const GgufTensor& tensor) {
  for (const ModuleId source : tensor.sources) {
    const std::vector<float> whole = merger.bias(source);
    std::vector<float> bias;
    for (const std::int64_t row : tensor.source_rows({0, tensor.spec.biases()}))
      bias.push_back(whole[row] * tensor.factor_of(row));
    writer.write(std::as_bytes(std::span(bias)));
  }
}

void copy_gguf_tensor(gguf::Writer& writer, const gguf::MappedTensor& tensor, Progress& progress) {
  constexpr size_t kBandBytes = 1 << 22;
  std::vector<std::byte> band;
  for (size_t first = 0; first < tensor.bytes.size(); first += kBandBytes) {
    check_interrupt();
    band.resize(std::min(kBandBytes, tensor.bytes.size() - first));
    tensor.file->copy(tensor.bytes.subspan(first, band.size()), band.data());
    writer.write(band);
    progress.advance(band.size());
  }
}

}  // namespace

GgufModel::GgufModel(const GgufLayout& layout, const GgufFileType& type)
    : layout_(layout), types_(type.types_of(layout)) {
  list_tensors();
}

GgufModel::GgufModel(const GgufModelFile& base, const GgufFileType* type, Merger& merger)
    : layout_(base.layout()), base_(&base) {
  for (const GgufTensor& tensor : layout_.tensors)
    types_.push_back(tensor.sources.empty() ? gguf::Type::f32 : base.rows_of(tensor, 0).type);
  if (type != nullptr) types_ = type->types_of(layout_);
  for (const ModulePlan& module : merger.plan().modules) {
    const bool is_as_stored = module.keeps_stored_codes() || !is_quantized(module.storage);
    if (is_as_stored && !merger.updates().changes_weight(module.spec.id))
      untouched_.insert(module.spec.id);
  }
  list_tensors();
  for (const gguf::MappedTensor* other : base.other_tensors())
    add({other->name, other->type, other->shape});
}

bool GgufModel::keeps_type(size_t index) const {
  return base_ != nullptr && base_->rows_of(layout_.tensors[index], 0).type == types_[index];
}

void GgufModel::list_tensors() {
  for (size_t i = 0; i < types_.size(); ++i) {
    const GgufTensor& tensor = layout_.tensors[i];
    add({tensor.name, types_[i], tensor.shape()});
    if (!tensor.spec.has_bias) continue;
    std::vector<std::int64_t> shape{tensor.spec.biases()};
    if (tensor.spec.id.expert >= 0) shape.insert(shape.begin(), std::ssize(tensor.sources));
    add({tensor.bias_name(), gguf::Type::f32, shape});
  }
}

std::vector<ModuleId> GgufModel::quantized_matrices() const {
  std::vector<ModuleId> ids;
  for (size_t i = 0; i < types_.size(); ++i) {
    const GgufTensor& tensor = layout_.tensors[i];
    if (can_calibrate(tensor, types_[i]) && !keeps_type(i))
      ids.insert(ids.end(), tensor.sources.begin(), tensor.sources.end());
  }
  return ids;
}

MergeMetrics GgufModel::write(gguf::Writer& writer, Merger& merger) const {
  Progress progress("exporting", writer.bytes(), Progress::Unit::bytes);
  MergeMetrics metrics;
  // The parts of a fused matrix share these.
  std::optional<MergedMatrix> matrix;
  gguf::Type matrix_type{};
  quant::Dither dither;
  const cpu::Gptq* feedback = nullptr;
  for (size_t i = 0; i < types_.size(); ++i) {
    const GgufTensor& tensor = layout_.tensors[i];
    if (tensor.sources.empty()) writer.write(std::as_bytes(std::span(tensor.constants)));
    const bool is_own_type = keeps_type(i);
    const bool keeps_scales = is_own_type && !gguf::float_type(types_[i]);
    const bool is_calibrated =
        calibrator_ != nullptr && can_calibrate(tensor, types_[i]) && !is_own_type;
    for (size_t k = 0; k < tensor.sources.size(); ++k) {
      const ModuleId source = tensor.sources[k];
      const gguf::MappedTensor own = is_own_type ? base_->rows_of(tensor, k) : gguf::MappedTensor();
      if (is_own_type && untouched_.contains(source)) {
        copy_gguf_tensor(writer, own, progress);
        continue;
      }
      if (keeps_scales) {
        matrix.reset();
        MergedMatrix merged(merger, source);
        metrics += write_gguf_rows(writer, merged, {tensor, types_[i], nullptr, {}, own.bytes}, 1,
                                   progress);
        own.file->release(own.bytes);
        continue;
      }
      if (!matrix || matrix->spec().id != source || types_[i] != matrix_type ||
          is_calibrated != (feedback != nullptr)) {
        matrix_type = types_[i];
        // The calibrator reads through the merger too.
        matrix.reset();
        feedback = is_calibrated ? calibrator_->feedback_for(source) : nullptr;
        matrix.emplace(merger, source);
        dither = feedback != nullptr ? quant::Dither() : keep_update(*matrix, types_[i]);
      }
      metrics += write_gguf_rows(writer, *matrix, {tensor, types_[i], feedback, dither},
                                 is_calibrated ? calibrator_->pool().size() : 1, progress);
    }
    if (tensor.spec.has_bias) write_gguf_bias(writer, merger, tensor);
  }
  if (base_ == nullptr) return metrics;
  for (const gguf::MappedTensor* other : base_->other_tensors())
    copy_gguf_tensor(writer, *other, progress);
  return metrics;
}

}  // namespace kbit
