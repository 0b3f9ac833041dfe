// Opens, checks, plans and loads the model of --draft-model.
#pragma once

#include <memory>
#include <optional>

#include "engine/speculative/model_drafter.h"
#include "runtime/opened_model.h"

namespace kbit {

/// A draft model whose weights are not loaded yet. It runs whole on the target's device, which is
/// that of rank 0 under tensor parallelism.
class DraftModel {
 public:
  /// Opens `target.options.draft_model`, and throws if it has another vocabulary. `tokenizer` is
  /// the target's, or null if that has not been loaded.
  DraftModel(const OpenedModel& target, const text::Tokenizer* tokenizer);

  bool needs_download() const { return opened_.needs_download(); }
  void read_headers() { opened_.read_headers(); }
  /// Plans the draft model's weights and KV cache, takes them out of the target's budget, and
  /// places the target in the rest.
  void reserve_memory(OpenedModel& target);
  /// Follows `read_headers` and `reserve_memory`.
  std::unique_ptr<Drafter> load() const;

 private:
  LoadPlan plan() const;
  void take_from_budget(OpenedModel& target);

  OpenedModel opened_;
  std::optional<ModelDrafter::Settings> settings_;
};

}  // namespace kbit
