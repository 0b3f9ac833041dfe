#include "convert/merge/merger.h"

#include <algorithm>
#include <numeric>

#include "base/arithmetic.h"
#include "base/interrupt.h"
#include "base/lanes.h"
#include "model/loading/host_quantizer.h"

namespace kbit {
namespace {

/// Σ (a − factor · b)²
double squared_distance(std::span<const float> a, std::span<const float> b, float factor = 1) {
  double total = 0;
  lanes::run([&] {
    lanes::Floats sums{};
    size_t i = 0;
    for (; i + lanes::kCount <= a.size(); i += lanes::kCount) {
      const lanes::Floats difference = lanes::load(&a[i]) - factor * lanes::load(&b[i]);
      sums += difference * difference;
    }
    for (; i < a.size(); ++i) sums[0] += (a[i] - factor * b[i]) * (a[i] - factor * b[i]);
    for (int lane = 0; lane < lanes::kCount; ++lane) total += sums[lane];
  });
  return total;
}

/// Σ (a − origin) · (b − origin)
double inner_product_from(std::span<const float> origin, std::span<const float> a,
                          std::span<const float> b) {
  double total = 0;
  lanes::run([&] {
    lanes::Floats sums{};
    size_t i = 0;
    for (; i + lanes::kCount <= a.size(); i += lanes::kCount) {
      const lanes::Floats from = lanes::load(&origin[i]);
      sums += (lanes::load(&a[i]) - from) * (lanes::load(&b[i]) - from);
    }
    for (; i < a.size(); ++i) sums[0] += (a[i] - origin[i]) * (b[i] - origin[i]);
    for (int lane = 0; lane < lanes::kCount; ++lane) total += sums[lane];
  });
  return total;
}

bool are_finite(std::span<const float> values) {
  // Infinity minus itself is NaN.
  return squared_distance(values, values) == 0;
}

/// `before` and `after` say whether the module's `values` were finite before and after storing.
void require_finite(const ModulePlan& module, std::string_view values, bool before, bool after) {
  if (!before) {
    throw error("{} has {} that are infinite or NaN", module.name, values)
        .cure("check the checkpoint, the adapter and --dtype");
  }
  if (!after) {
    throw error("{} has {} that are too large for the type to be written", module.name, values)
        .cure("write bfloat16, which has the range of float32");
  }
}

float dora_factor(float magnitude, double squared_norm) {
  return squared_norm > 0 ? static_cast<float>(magnitude / std::sqrt(squared_norm)) : 0;
}

DequantizedRows start_of(const ModulePlan& module, const Updates& updates, ModuleReader& reader) {
  const AdapterTensor* weight = updates.find(module.spec.id, Updates::Kind::weight);
  return weight != nullptr ? DequantizedRows(*weight) : DequantizedRows(module, reader);
}

/// Calls `visit` with each run of consecutive row numbers in `numbers`, as the first of those
/// numbers and the run's part of `rows`.
template <class Visit>
void for_each_row_run(std::span<const std::int64_t> numbers, std::span<float> rows, Visit visit) {
  const size_t cols = rows.size() / numbers.size();
  for (size_t first = 0, end = 1; first < numbers.size(); first = end++) {
    while (end < numbers.size() && numbers[end] == numbers[end - 1] + 1) ++end;
    visit(numbers[first], rows.subspan(first * cols, (end - first) * cols));
  }
}

/// A merged matrix before it is rounded.
class ExactRows final : public WeightSource {
 public:
  explicit ExactRows(MergedMatrix& matrix)
      : WeightSource(DType::float32, matrix.spec().rows, matrix.spec().cols), matrix_(matrix) {}

  HostMatrix read(std::int64_t first_row, std::int64_t count) override {
    band_.resize(count * cols());
    matrix_.stream(first_row, count, [&](std::int64_t first, std::span<float> values) {
      std::ranges::copy(values, &band_[(first - first_row) * cols()]);
    });
    return {reinterpret_cast<const std::byte*>(band_.data()), dtype(), count, cols()};
  }

 private:
  MergedMatrix& matrix_;
  std::vector<float> band_;
};

}  // namespace

void MergeMetrics::operator+=(const MergeMetrics& other) {
  error += other.error;
  uncancelled_error += other.uncancelled_error;
  update += other.update;
  along += other.along;
  weights += other.weights;
}

std::optional<double> MergeMetrics::kept() const {
  return update > 0 ? std::optional(along / update) : std::nullopt;
}

std::optional<double> MergeMetrics::noise() const {
  return weights > 0 ? std::optional(std::sqrt(uncancelled_error / weights)) : std::nullopt;
}

Merger::Merger(const LoadPlan& base, const LoadPlan& trained_on, const AdapterPlan* adapter,
               Backend& backend, int threads)
    : plan_(base),
      trained_on_(trained_on),
      updates_(adapter),
      reader_(backend),
      trained_reader_(backend),
      pool_(threads),
      scratch_(threads) {
  for (size_t i = 0; i < base.modules.size(); ++i) places_[base.modules[i].spec.id] = i;
}

std::vector<float> Merger::bias(ModuleId id, DType dtype) {
  const ModulePlan& own = module(id);
  std::vector<float> values(own.spec.rows);
  if (const AdapterTensor* saved = updates_.find(id, Updates::Kind::bias)) {
    values = saved->from_stored(*saved->stored);
  } else if (own.spec.has_bias) {
    values = read_all(*reader_.bias(own));
  }
  // The LoRA bias is scaled, as in the forward pass. PEFT's merge into 4 or 8 bits omits the scale.
  if (const AdapterTensor* added = updates_.find(id, Updates::Kind::b_bias)) {
    const std::vector<float> terms = added->from_stored(*added->stored);
    for (size_t i = 0; i < terms.size(); ++i) values[i] += added->scale * terms[i];
  }
  const bool was_finite = are_finite(values);
  std::vector<std::byte> stored(values.size() * size_of(dtype));
  round_into(values, dtype, stored.data());
  require_finite(own, "biases", was_finite, are_finite(values));
  return values;
}

MergedMatrix::MergedMatrix(Merger& merger, ModuleId id)
    : merger_(merger),
      module_(merger.module(id)),
      update_(merger.updates_.low_rank(module_.spec)),
      token_rows_(merger.updates_.token_rows(id)),
      is_adapted_(merger.updates_.changes_weight(id) && !module_.is_new),
      is_replaced_(merger.updates_.find(id, Updates::Kind::weight) != nullptr),
      start_(start_of(module_, merger.updates_, merger.reader_)) {
  const ModulePlan& trained = merger.trained_on_.modules[merger.places_.at(id)];
  if (is_replaced_ || (is_adapted_ && !trained.has_weights_of(module_)))
    trained_on_.emplace(trained, merger.trained_reader_);
  if (module_.spec.kind == ModuleKind::embedding && !update_.magnitude.empty()) find_column_gains();
}

void MergedMatrix::find_column_gains() {
  constexpr std::int64_t kRows = 256;
  const std::int64_t cols = spec().cols;
  std::vector<double> squares(cols);
  std::vector<float> band;
  for (std::int64_t first = 0; first < spec().rows; first += kRows) {
    const std::int64_t count = std::min(kRows, spec().rows - first);
    band.resize(count * cols);
    start_.move_to(first, count);
    start_.read(first, band);
    update_.add_to(band, first);
    for (const float* row = band.data(); row != band.data() + band.size(); row += cols) {
      for (std::int64_t col = 0; col < cols; ++col) squares[col] += row[col] * row[col];
    }
  }
  for (std::int64_t col = 0; col < cols; ++col)
    column_gains_.push_back(dora_factor(update_.magnitude[col], squares[col]));
}

void MergedMatrix::apply(std::span<float> rows, std::int64_t first) const {
  update_.add_to(rows, first);
  token_rows_.copy_to(rows, first);
  if (update_.magnitude.empty()) return;
  const std::int64_t cols = spec().cols;
  for (; !rows.empty(); rows = rows.subspan(cols), ++first) {
    const std::span<float> row = rows.first(cols);
    if (column_gains_.empty()) {
      const float gain = dora_factor(update_.magnitude[first], squared_distance(row, row, 0));
      for (float& value : row) value *= gain;
    } else {
      for (std::int64_t col = 0; col < cols; ++col) row[col] *= column_gains_[col];
    }
  }
}

MergedMatrix::Outcome MergedMatrix::merge_piece(std::span<const std::int64_t> numbers,
                                                std::int64_t place, std::span<float> scratch,
                                                const Store& store) const {
  const size_t size = scratch.size() / 3;
  const std::span<float> rows = scratch.first(size);
  const std::span<float> before = scratch.subspan(size, size);
  const std::span<float> target = scratch.last(size);
  Outcome outcome;
  const auto read = [&](const DequantizedRows& source, std::span<float> values) {
    for_each_row_run(numbers, values,
                     [&](std::int64_t first, std::span<float> run) { source.read(first, run); });
  };
  const auto add_update = [&](std::span<float> values) {
    for_each_row_run(numbers, values,
                     [&](std::int64_t first, std::span<float> run) { apply(run, first); });
  };
  read(start_, rows);
  if (is_adapted_) {
    if (trained_on_) {
      read(*trained_on_, before);
    } else {
      std::ranges::copy(rows, before.begin());
    }
    add_update(rows);
    const bool is_other_base = trained_on_ && !is_replaced_;
    std::ranges::copy(is_other_base ? before : rows, target.begin());
    if (is_other_base) add_update(target);
  }
  outcome.was_finite = are_finite(rows);
  if (!outcome.was_finite) return outcome;
  if (update_gain_ != 1) {
    const std::vector<float> snapped = is_quantized(module_.storage)
                                           ? std::vector<float>()
                                           : snapped_to_grid(rows, merger_.plan_.merged_base);
    const std::span<const float> base =
        snapped.empty() ? std::span<const float>(before) : std::span(snapped);
    for (size_t i = 0; i < size; ++i) rows[i] = base[i] + update_gain_ * (rows[i] - base[i]);
  }
  store(place, rows);
  outcome.stayed_finite = are_finite(rows);
  if (!is_adapted_) return outcome;
  const double error = squared_distance(rows, target);
  outcome.metrics = {.error = error,
                     .uncancelled_error = error,
                     .update = squared_distance(target, before),
                     .along = inner_product_from(before, rows, target),
                     .weights = squared_distance(target, target, 0)};
  return outcome;
}

quant::Dither MergedMatrix::choose_dither(const quant::RoundTrip& round_trip) {
  if (!is_adapted_ && !module_.has_merged_update) return {};
  ExactRows source(*this);
  return kbit::choose_dither(source, 1, round_trip);
}

MergedMatrix::UpdateSample MergedMatrix::sample_update() {
  const bool is_base_known = is_quantized(module_.storage);
  if (is_base_known
          ? !is_adapted_ || trained_on_
          : !module_.has_merged_update || spec().cols % merger_.plan_.merged_base.block_size != 0) {
    return {};
  }
  ExactRows source(*this);
  const auto sample_at = [&](float gain) {
    update_gain_ = gain;
    return sample_of(source, 1, 1 << 16);
  };
  std::vector<quant::SampleRun> base = sample_at(0);
  std::vector<quant::SampleRun> merged = sample_at(1);
  double update = 0;
  double weights = 0;
  for (size_t i = 0; i < base.size(); ++i) {
    update += squared_distance(merged[i].weights, base[i].weights);
    weights += squared_distance(base[i].weights, base[i].weights, 0);
  }
  // Weights that were never on the quantization grid miss it by 8% or more.
  if (!is_base_known && update > 0.05 * 0.05 * weights) return {};
  return {std::move(base), std::move(merged)};
}

MergeMetrics MergedMatrix::stream(std::int64_t first_row, std::int64_t count, const Store& store,
                                  std::int64_t least_rows) {
  std::vector<std::int64_t> rows(count);
  std::iota(rows.begin(), rows.end(), first_row);
  return stream(
      rows, [&](std::int64_t place, std::span<float> values) { store(first_row + place, values); },
      least_rows);
}

MergeMetrics MergedMatrix::stream(std::span<const std::int64_t> rows, const Store& store,
                                  std::int64_t least_rows) {
  check_interrupt();
  if (rows.empty()) return {};
  const std::int64_t count = std::ssize(rows);
  const auto [lowest, highest] = std::ranges::minmax(rows);
  start_.move_to(lowest, highest + 1 - lowest);
  if (trained_on_) trained_on_->move_to(lowest, highest + 1 - lowest);

  // A piece goes through every step while it is in the core's CPU cache.
  const std::int64_t cols = spec().cols;
  const std::int64_t piece_rows = std::max(least_rows, 4 * divide_up(4096, cols));
  for (std::vector<float>& scratch : merger_.scratch_) scratch.resize(3 * piece_rows * cols);
  std::vector<Outcome> outcomes(divide_up(count, piece_rows));
  merger_.pool_.run(std::ssize(outcomes), [&](std::int64_t piece, int thread) {
    const std::int64_t place = piece * piece_rows;
    const std::int64_t size = std::min(piece_rows, count - place);
    outcomes[piece] =
        merge_piece(rows.subspan(place, size), place,
                    std::span(merger_.scratch_[thread]).first(3 * size * cols), store);
  });

  MergeMetrics metrics;
  for (const Outcome& outcome : outcomes) {
    require_finite(module_, "weights", outcome.was_finite, outcome.stayed_finite);
    metrics += outcome.metrics;
  }
  return metrics;
}

}  // namespace kbit
