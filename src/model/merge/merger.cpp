#include "model/merge/merger.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/interrupt.h"
#include "base/lanes.h"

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

bool are_finite(std::span<const float> values) {
  // Infinity minus itself is NaN.
  return squared_distance(values, values) == 0;
}

/// `values` says what of the module was checked, before it was stored and after.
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

float dora_factor(float magnitude, double squared_length) {
  return squared_length > 0 ? static_cast<float>(magnitude / std::sqrt(squared_length)) : 0;
}

DecodedRows start_of(const ModulePlan& module, const Updates& updates, ModuleReader& reader) {
  const AdapterTensor* weight = updates.find(module.spec.id, Updates::Kind::weight);
  return weight != nullptr ? DecodedRows(*weight) : DecodedRows(module, reader);
}

}  // namespace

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
  // With the scale, as in the forward pass. PEFT's own merge into 4 or 8 bits leaves it out.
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
      is_replaced_(merger.updates_.find(id, Updates::Kind::weight) != nullptr),
      start_(start_of(module_, merger.updates_, merger.reader_)) {
  const ModulePlan& trained = merger.trained_on_.modules[merger.places_.at(id)];
  if (is_replaced_ || (update_.rank > 0 && !trained.has_weights_of(module_)))
    trained_on_.emplace(trained, merger.trained_reader_);
  if (module_.spec.kind == ModuleKind::table && !update_.magnitude.empty()) find_column_gains();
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

MergedMatrix::Outcome MergedMatrix::merge_piece(std::int64_t first, std::span<float> scratch,
                                                const Store& store) const {
  const size_t size = scratch.size() / 3;
  const std::span<float> rows = scratch.first(size);
  const std::span<float> before = scratch.subspan(size, size);
  const std::span<float> target = scratch.last(size);
  const bool is_adapted = is_replaced_ || update_.rank > 0;
  Outcome outcome;
  start_.read(first, rows);
  if (is_adapted) {
    if (trained_on_) {
      trained_on_->read(first, before);
    } else {
      std::ranges::copy(rows, before.begin());
    }
    apply(rows, first);
    const bool is_other_base = trained_on_ && !is_replaced_;
    std::ranges::copy(is_other_base ? before : rows, target.begin());
    if (is_other_base) apply(target, first);
    outcome.drift.update = squared_distance(target, before);
  }
  outcome.was_finite = are_finite(rows);
  if (!outcome.was_finite) return outcome;
  store(first, rows);
  outcome.stayed_finite = are_finite(rows);
  if (is_adapted) outcome.drift.error = squared_distance(rows, target);
  return outcome;
}

Drift MergedMatrix::stream(std::int64_t first_row, std::int64_t count, const Store& store,
                           std::int64_t least_rows) {
  check_interrupt();
  start_.move_to(first_row, count);
  if (trained_on_) trained_on_->move_to(first_row, count);

  // A piece goes through every step while it is in the core's cache.
  const std::int64_t cols = spec().cols;
  const std::int64_t piece_rows = std::max(least_rows, 4 * divide_up(4096, cols));
  for (std::vector<float>& scratch : merger_.scratch_) scratch.resize(3 * piece_rows * cols);
  std::vector<Outcome> outcomes(divide_up(count, piece_rows));
  merger_.pool_.run(std::ssize(outcomes), [&](std::int64_t piece, int thread) {
    const std::int64_t rows = std::min(piece_rows, count - piece * piece_rows);
    outcomes[piece] =
        merge_piece(first_row + piece * piece_rows,
                    std::span(merger_.scratch_[thread]).first(3 * rows * cols), store);
  });

  Drift drift;
  for (const Outcome& outcome : outcomes) {
    require_finite(module_, "weights", outcome.was_finite, outcome.stayed_finite);
    drift += outcome.drift;
  }
  return drift;
}

}  // namespace kbit
