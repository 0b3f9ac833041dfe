// The steps that every command on a model starts with.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "formats/output.h"
#include "kbit/checkpoint.h"
#include "model/adapter/peft_adapter.h"
#include "model/adapter/resizing.h"
#include "model/generation_config.h"
#include "model/loading/plan.h"
#include "runtime/model_files.h"
#include "runtime/ranks/worker_group.h"

namespace kbit {

/// What `--quant` is where neither the checkpoint nor an adapter has its own.
enum class DefaultQuant { nf4_unless_merged, nf4, none };

GenerationConfig read_generation_config(const Repository& repository);

/// A model whose options and config have been checked.
struct OpenedModel : ModelFiles {
  /// `checked_policy` gives way to the one that an adapter's defaults lead to.
  OpenedModel(const std::string& model, const LoadOptions& given, Policy checked_policy,
              DefaultQuant default_quant = DefaultQuant::nf4_unless_merged);

  /// The same base, whose headers have been read, with another adapter or with none.
  OpenedModel with_other_adapter(const std::string& path) const;

  /// For work that writes the model, and so must plan all of it and not one rank's share.
  void ignore_tensor_parallelism();
  /// If there are to be several, starts them, and opens `backend` again with its share of the
  /// machine.
  void start_ranks();
  /// On all of those. `device` is `backend`, wherever that has moved.
  std::unique_ptr<Decoder> load_decoder(const LoadPlan& plan, Backend& device) const;

  /// Whether `read_headers` would download weights.
  bool needs_download() const;
  /// Fetches the weight files and reads their headers, unless the weights are dummies.
  void read_headers();
  /// Before `read_headers`, what the plan will be if the checkpoint is as its config says.
  LoadPlan plan(const Policy& under) const;
  LoadPlan plan() const { return plan(policy); }

  /// For work on the CPU, whatever the device.
  int host_threads() const;
  Choice<std::uint64_t> budget() const;
  GenerationConfig generation_config() const { return read_generation_config(repository); }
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

  /// Those given, with an adapter's defaults.
  LoadOptions options;
  Policy policy;
  std::shared_ptr<Backend> backend;
  Config config;
  /// Present if the adapter changes the vocabulary's size. The base is then the resized one.
  std::optional<Resizing> resizing;
  Architecture architecture;
  std::optional<TensorIndex> tensors;
  /// Empty without an adapter.
  AdapterBase adapter_base;
  /// If there is an adapter: once `read_headers` has run, or else if it would download.
  std::optional<AdapterPlan> adapter_plan;
  /// What the adapters that a server adds will take.
  std::uint64_t served_adapter_bytes = 0;
  /// Set by training.
  int data_parallel_size = 1;
  /// Absent for one rank.
  std::optional<ranks::WorkerGroup> workers;
  /// A decoder on `backend` whose weights `load_decoder` may share. May be null.
  const Decoder* loaded = nullptr;

 private:
  void default_to_merged_grid();
  void plan_adapter();

  /// Without the adapter's, which must not pass to another.
  std::string given_template_kwargs_;
};

void log_warnings(const LoadPlan& plan);

}  // namespace kbit
