// Runs a model on some texts with only one layer in memory.
#pragma once

#include <span>
#include <vector>

#include "model/loading/module_reader.h"
#include "nn/layer.h"

namespace kbit {

/// Token sequences that do not attend to one another.
using Windows = std::vector<std::vector<TokenId>>;

class LayerwiseRun {
 public:
  /// Embeds the windows. All arguments must outlive it.
  LayerwiseRun(const LoadPlan& plan, ModuleReader& reader, Backend& backend,
               const Windows& windows);

  /// The peak memory of a run, with or without the LM head.
  static std::uint64_t bytes_for(const LoadPlan& plan, const Backend& backend,
                                 const Windows& windows, bool with_head);

  /// The index of the next layer. After the last layer, it is the number of layers.
  int layer() const { return layer_; }
  /// Runs the next layer without advancing, and passes its matrices' inputs to `observer`. After
  /// the last layer, it passes the LM head's input.
  void observe(const InputObserver& observer) { run_layer(&observer, false); }
  /// Runs the next layer and advances. `observer` may be null.
  void advance(const InputObserver* observer = nullptr) { run_layer(observer, true); }

  /// Runs both models to their ends, and returns KL(this ‖ other).
  Comparison compare(LayerwiseRun& other);

 private:
  /// Windows that run as one batch, with their hidden states and their side values.
  struct MicroBatch {
    std::span<const std::vector<TokenId>> windows;
    Tensor states;
    std::vector<Value> side_values;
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
