// Runs a model on some texts with only one layer in memory.
#pragma once

#include <span>
#include <vector>

#include "model/loading/module_reader.h"
#include "nn/layers.h"

namespace kbit {

/// Sequences that are read each by itself.
using Windows = std::vector<std::vector<TokenId>>;

class LayerwiseRun {
 public:
  /// Embeds the windows. All arguments must outlive it.
  LayerwiseRun(const LoadPlan& plan, ModuleReader& reader, Backend& backend,
               const Windows& windows);

  /// The most memory that it takes, with or without the head.
  static std::uint64_t bytes_for(const LoadPlan& plan, const Backend& backend,
                                 const Windows& windows, bool with_head);

  /// The layer that comes next. After the last, their number.
  int layer() const { return layer_; }
  /// Runs that layer, and shows `observer` its matrices' inputs. After the last, it shows the
  /// head's.
  void observe(const InputObserver& observer) { run_layer(&observer, false); }
  /// The same, and goes on to the next. `observer` may be null.
  void advance(const InputObserver* observer = nullptr) { run_layer(observer, true); }

  /// How far the predictions of `other` are from this model's. Both first run to their ends.
  Comparison compare(LayerwiseRun& other);

 private:
  /// Windows that run together.
  struct MicroBatch {
    std::span<const std::vector<TokenId>> windows;
    Tensor states;
  };

  template <class Predicate>
  Parameters load(const Predicate& is_wanted) const;
  Batch batch_of(const MicroBatch& micro_batch);
  void run_layer(const InputObserver* observer, bool advances);

  const LoadPlan& plan_;
  ModuleReader& reader_;
  Backend& backend_;
  std::vector<MicroBatch> micro_batches_;
  BatchBuilder builder_;
  DecoderCache cache_;
  int layer_ = 0;
};

}  // namespace kbit
