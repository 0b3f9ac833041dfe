// The steps that every command on a model starts with.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "formats/output.h"
#include "kbit/checkpoint.h"
#include "model/adapter/peft_adapter.h"
#include "model/adapter/resizing.h"
#include "model/embedding_config.h"
#include "model/generation_config.h"
#include "model/loading/plan.h"
#include "runtime/model_files.h"
#include "runtime/ranks/worker_group.h"

namespace kbit {

/// The default of `--quant`, if neither the checkpoint nor an adapter sets one.
enum class DefaultQuant { nf4_unless_merged, nf4, none };

GenerationConfig read_generation_config(const Repository& repository);

/// A model whose options and config have been checked, and whose weights are not loaded yet.
struct OpenedModel : ModelFiles {
  /// An adapter's recorded quantization options take precedence over `checked_policy`.
  OpenedModel(const std::string& model, const LoadOptions& given, QuantPolicy checked_policy,
              DefaultQuant default_quant = DefaultQuant::nf4_unless_merged);

  /// The same base, whose headers have been read, with another adapter or with none. Its head
  /// must have the shape of this one's, unless the caller `applies_score_head` itself.
  OpenedModel with_other_adapter(const std::string& path, bool applies_score_head = false) const;

  /// Makes the model a classifier with `head`, in place of the head that it has.
  void set_score_head(const ScoreHead& head);
  /// Throws if the model has no LM head. `purpose` ends the sentence "it cannot ...".
  void require_language_model(std::string_view purpose) const;

  /// For commands that write the model, and so must plan all of it rather than one rank's shard.
  void ignore_tensor_parallelism();
  /// If the options ask for several ranks, starts them, and reopens `backend` with this rank's
  /// threads. Throws if the GPU is only assumed.
  void start_ranks();
  /// Loads the weights on every rank. `device` is `backend`, even if that has been moved from here.
  std::unique_ptr<Decoder> load_decoder(const LoadPlan& plan, Backend& device) const;

  /// Whether `read_headers` would download weights.
  bool needs_download() const;
  /// Fetches the weight files and reads their headers, unless the weights are dummies.
  void read_headers();
  /// The load plan. Before `read_headers`, it assumes that the checkpoint matches its config.
  LoadPlan plan(const QuantPolicy& under, StoredModules stored = StoredModules::keep) const;
  LoadPlan plan() const { return plan(policy); }

  /// The number of threads for host work, whatever the device.
  int host_threads() const;
  Choice<std::uint64_t> budget() const;
  /// The host's budget, if `budget` is a GPU's.
  Choice<std::uint64_t> host_budget() const;
  GenerationConfig generation_config() const { return read_generation_config(repository); }
  EmbeddingConfig embedding_config() const {
    return architecture.score_head ? EmbeddingConfig() : EmbeddingConfig::read(repository);
  }
  ModelInfo describe(const LoadPlan& plan, const MemoryEstimate& memory) const;
  /// What an adapter that is trained on the plan should record.
  AdapterBase as_base(const LoadPlan& plan) const;
  /// Plans a saved adapter for `base`, a plan of this model, and checks it against that base.
  AdapterPlan checked_adapter(const ModelFiles& files, const LoadPlan& base) const;
  /// Quantizes a merged base as it was quantized for the adapter that recorded `base`.
  void round_as(const AdapterBase& base);
  /// Whether the fine-tune, an adapter or a merged one, was trained on plain text alone.
  bool takes_plain_text() const;
  /// The files that a command on this model reads, with `others`.
  Inputs inputs(const std::vector<std::string>& others = {}) const;

  /// The user's options, completed with an adapter's defaults.
  LoadOptions options;
  QuantPolicy policy;
  std::shared_ptr<Backend> backend;
  Config config;
  /// Present if the adapter changes the vocabulary's size. The base is then the resized one.
  std::optional<VocabResize> resizing;
  Architecture architecture;
  std::optional<TensorIndex> tensors;
  /// Empty without an adapter.
  AdapterBase adapter_base;
  /// The adapter's plan. It is set by `read_headers`, or earlier if the base must be downloaded.
  std::optional<AdapterPlan> adapter_plan;
  /// The memory to set aside for the adapters that a server adds.
  std::uint64_t served_adapter_bytes = 0;
  /// The memory of a draft model, which `budget` leaves out.
  std::uint64_t draft_model_bytes = 0;
  /// What plans leave in host memory. It starts as the options ask: see placement_search.h.
  Placement placement;
  /// Set by training.
  int data_parallel_size = 1;
  /// The workers of a run with several ranks.
  std::optional<ranks::WorkerGroup> workers;
  /// A decoder on `backend` whose weights `load_decoder` may share. May be null.
  const Decoder* loaded = nullptr;

 private:
  Choice<std::uint64_t> whole_budget() const;
  void default_to_merged_grid();
  void plan_adapter();
  /// Gives the model the score head of its adapter, or else the checkpoint's own head.
  void use_adapters_head();
  Fingerprint fingerprint(const LoadPlan& plan) const;

  /// The user's template variables without this adapter's, which another adapter must not inherit.
  std::string given_template_kwargs_;
  /// What `config` was before `set_score_head` changed it.
  std::optional<Config> config_without_head_;
};

void log_warnings(const LoadPlan& plan);

/// Says what a GPU leaves in host memory, and which options do that. Empty if it leaves nothing.
std::string describe_placement(const ModelInfo& info);

}  // namespace kbit
