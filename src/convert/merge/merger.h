// Merges a LoRA adapter into its base, a few rows at a time, and measures the rounding error.
#pragma once

#include <cmath>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "base/thread_pool.h"
#include "convert/merge/updates.h"
#include "model/adapter/dequantized_rows.h"
#include "quant/dither.h"

namespace kbit {

/// How closely the written weights follow base plus update, as sums over the adapted weights.
struct MergeMetrics {
  void operator+=(const MergeMetrics& other);
  /// ‖written − (base + update)‖ / ‖update‖, or 0 without an update.
  double drift() const { return update > 0 ? std::sqrt(error / update) : 0; }
  /// ⟨written − base, update⟩ / ‖update‖²
  std::optional<double> kept() const;
  /// ‖written − (base + update)‖ / ‖base + update‖
  std::optional<double> noise() const;

  /// ‖written − (base + update)‖², and the part of it that calibration does not cancel.
  double error = 0;
  double uncancelled_error = 0;
  /// ‖update‖², ⟨written − base, update⟩ and ‖base + update‖².
  double update = 0;
  double along = 0;
  double weights = 0;
};

class Merger {
 public:
  /// Merges `adapter`, which may be null, into `base`. Drift is measured from `trained_on`, the
  /// same model as it was quantized in training. All arguments must outlive the Merger.
  Merger(const LoadPlan& base, const LoadPlan& trained_on, const AdapterPlan* adapter,
         Backend& backend, int threads);

  const LoadPlan& plan() const { return plan_; }
  /// A fused module has the id of its first part.
  const ModulePlan& module(ModuleId id) const { return plan_.modules[places_.at(id)]; }
  Updates& updates() { return updates_; }
  /// The merged bias, rounded to `dtype`: zeros if neither the base nor the adapter has one. Throws
  /// if a value is not finite, before or after rounding.
  std::vector<float> bias(ModuleId id, DType dtype = DType::float32);

 private:
  friend class MergedMatrix;

  const LoadPlan& plan_;
  const LoadPlan& trained_on_;
  std::map<ModuleId, size_t> places_;
  Updates updates_;
  ModuleReader reader_;
  ModuleReader trained_reader_;
  ThreadPool pool_;
  /// One scratch buffer per thread.
  std::vector<std::vector<float>> scratch_;
};

/// One module's merged weight, with rows as outputs. Only one may use a Merger at a time.
class MergedMatrix {
 public:
  /// Stores whole rows from row `first` on, and overwrites them with the values that will be read
  /// back. It runs on several threads, and must not throw.
  using Store = std::function<void(std::int64_t first, std::span<float> rows)>;

  MergedMatrix(Merger& merger, ModuleId id);

  const ModuleSpec& spec() const { return module_.spec; }
  /// Passes the merged rows to `store` in pieces of at least `least_rows`. Throws if a value is not
  /// finite, before or after storing.
  MergeMetrics stream(std::int64_t first_row, std::int64_t count, const Store& store,
                      std::int64_t least_rows = 1);
  /// Streams these rows, in this order. `store` is given places in `rows` instead of row numbers.
  MergeMetrics stream(std::span<const std::int64_t> rows, const Store& store,
                      std::int64_t least_rows = 1);
  /// The dither that best keeps the update through `round_trip`. There is none unless the matrix
  /// has an update, from the adapter or from an earlier merge.
  quant::Dither choose_dither(const quant::RoundTrip& round_trip);
  /// Samples of the same weights without the update and with it. Both are empty unless the base is
  /// quantized, or was before an earlier merge.
  struct UpdateSample {
    std::vector<quant::SampleRun> base;
    std::vector<quant::SampleRun> merged;
  };
  UpdateSample sample_update();
  /// Scales the update in all later calls: see quant::choose_update_gain.
  void set_update_gain(float gain) { update_gain_ = gain; }

 private:
  struct Outcome {
    MergeMetrics metrics;
    bool was_finite = true;
    bool stayed_finite = true;
  };

  Outcome merge_piece(std::span<const std::int64_t> numbers, std::int64_t place,
                      std::span<float> scratch, const Store& store) const;
  void apply(std::span<float> rows, std::int64_t first) const;
  void find_column_gains();

  Merger& merger_;
  const ModulePlan& module_;
  LowRankUpdate update_;
  TokenRows token_rows_;
  bool is_adapted_;
  /// Whether the adapter holds a weight that takes the base's place.
  bool is_replaced_;
  /// The weights that the update is added to.
  DequantizedRows start_;
  /// The base that the adapter was trained on, if it is adapted and `start_` is something else.
  std::optional<DequantizedRows> trained_on_;
  /// DoRA's scale for each column of an embedding, whose outputs are its columns.
  std::vector<float> column_gains_;
  float update_gain_ = 1;
};

}  // namespace kbit
