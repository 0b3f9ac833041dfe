// Work on checkpoints that needs no model in memory.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kbit/calibration.h"
#include "kbit/doctor.h"
#include "kbit/model.h"

namespace kbit {

struct ModuleInfo {
  /// Its path in the checkpoint.
  std::string name;
  std::vector<std::int64_t> shape;
  /// "nf4", "fp4", "int8", "float32", "bfloat16" or "float16".
  std::string storage;
  std::string reason;
  /// As stored that way, with scales and bias. 0 if the weights are another module's.
  std::uint64_t bytes = 0;
};

/// The memory that a loaded model takes, in bytes.
struct MemoryEstimate {
  /// In the device's layout. On a CPU the embedding table stays in its file, and is not counted.
  std::uint64_t weights = 0;
  /// The peak of the whole process while it loads the model.
  std::uint64_t loading = 0;
  /// The cache for one sequence that fills the context.
  std::uint64_t cache = 0;
  /// The peak of the whole process with that sequence.
  std::uint64_t total = 0;
  int context = 0;
  Choice<std::uint64_t> budget;
  /// The longest context, up to `context`, that fits the budget. 0 if the model does not fit.
  int fitting_context = 0;

  bool fits() const { return fitting_context == context; }
};

/// Changes to the options under which a model would fit its budget.
struct Remedy {
  /// Options to set, such as "--quant nf4 --max-model-len 512". May be empty.
  std::string with;
  /// Options to leave out, such as "--skip-modules".
  std::vector<std::string> without;

  /// "with --quant nf4 and without --skip-modules".
  std::string describe() const;
};

struct Inspection {
  /// Without `load_seconds`.
  ModelInfo model;
  std::vector<ModuleInfo> modules;
  /// Of all modules, and of those that are not quantized.
  std::uint64_t bytes = 0;
  std::uint64_t unquantized_bytes = 0;
  /// Over the whole model, and over its quantized modules (0 if there are none).
  double bits_per_weight = 0;
  double bits_per_quantized_weight = 0;
  /// At a context of `max_model_len`.
  MemoryEstimate memory;
  /// Absent if the model fits as it is, or under no options.
  std::optional<Remedy> remedy;
};

/// What `Model::load` would do. Reads headers only, and downloads no weights.
Inspection inspect(const std::string& model, const LoadOptions& options = {});

struct QuantizeOptions : LoadOptions, CalibrationOptions {
  /// In bytes. A larger tensor gets a shard of its own.
  std::uint64_t max_shard_size = 5'000'000'000;
  bool overwrite = false;
};

struct QuantizeResult {
  /// Of the tensors written.
  std::uint64_t bytes = 0;
  double seconds = 0;
  std::optional<CalibrationReport> calibration;
  /// As in MergeResult. A checkpoint does not hold its update apart from its base, so this is
  /// absent, though a merged update is kept.
  std::optional<double> kept;
};

/// Writes a bitsandbytes checkpoint, with its config, tokenizer and chat template, one tensor at a
/// time. The folder appears whole or not at all.
QuantizeResult quantize(const std::string& model, const std::string& output_dir,
                        const QuantizeOptions& options = {});

}  // namespace kbit
