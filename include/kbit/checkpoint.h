// Work on checkpoints that needs no model in memory.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kbit/calibration.h"
#include "kbit/doctor.h"
#include "kbit/model.h"
#include "kbit/publish.h"

namespace kbit {

struct ModuleInfo {
  /// The module's path in the checkpoint.
  std::string name;
  std::vector<std::int64_t> shape;
  /// "nf4", "fp4", "int8", "float32", "bfloat16" or "float16", or the type that the module has in a
  /// checkpoint of another format, such as "Q4_K".
  std::string storage;
  std::string reason;
  /// The stored size, with scales and bias. It is 0 if the weights are tied to another module's.
  std::uint64_t bytes = 0;
  /// "cpu" for a module that a GPU leaves on the host, and otherwise the model's device.
  std::string device;
};

/// The memory that a loaded model takes, in bytes.
struct MemoryEstimate {
  /// The weights in the device's layout. On a CPU the embedding table stays in its file, and is not
  /// counted.
  std::uint64_t weights = 0;
  /// The peak of the whole process while it loads the model.
  std::uint64_t loading = 0;
  /// The KV cache for one sequence that fills the context.
  std::uint64_t cache = 0;
  /// If the model has recurrent layers, the slots that this context needs for their states and
  /// snapshots, and the bytes of those slots.
  int state_slots = 0;
  std::uint64_t states = 0;
  /// The peak of the whole process with that sequence.
  std::uint64_t total = 0;
  int context = 0;
  Choice<std::uint64_t> budget;
  /// The longest context, up to `context`, that fits the budget. 0 if the model does not fit.
  int fitting_context = 0;
  /// On a GPU, all of the above is the card's, and this is the host's part.
  HostMemory host;

  bool fits() const { return fitting_context == context && host.fits(); }
};

/// Changes to the options under which a model would fit its budget.
struct Remedy {
  /// The options to set, such as "--quant nf4 --max-model-len 512". May be empty.
  std::string with;
  /// The options to leave out, such as "--skip-modules".
  std::vector<std::string> without;

  /// Returns a phrase such as "with --quant nf4 and without --skip-modules".
  std::string describe() const;
};

struct Inspection {
  /// Its `load_seconds` is not set.
  ModelInfo model;
  std::vector<ModuleInfo> modules;
  /// The size of all modules, and of the unquantized ones.
  std::uint64_t bytes = 0;
  std::uint64_t unquantized_bytes = 0;
  /// The mean over the whole model, and over its quantized modules (0 if there are none).
  double bits_per_weight = 0;
  double bits_per_quantized_weight = 0;
  /// The estimate for a context of `max_model_len`.
  MemoryEstimate memory;
  /// This is absent if the model fits as it is, or if no options would make it fit.
  std::optional<Remedy> remedy;
};

/// Reports what `Model::load` would do. It reads only headers, and downloads no weights.
Inspection inspect(const std::string& model, const LoadOptions& options = {});

struct QuantizeOptions : LoadOptions, CalibrationOptions, PushOptions {
  /// Max bytes in each file. A larger tensor gets a shard of its own.
  std::uint64_t max_shard_size = 5'000'000'000;
  bool overwrite = false;
};

struct QuantizeResult {
  /// The size of the tensors written.
  std::uint64_t bytes = 0;
  double seconds = 0;
  std::optional<CalibrationReport> calibration;
  /// This is as in MergeResult, but always absent: a merged update is preserved, but the checkpoint
  /// does not store it separately from the base.
  std::optional<double> kept;
  /// The address of the repository that the result was pushed to, or empty.
  std::string hub_url;
};

/// Writes a quantized checkpoint, with its config, tokenizer and chat template, one tensor at a
/// time. The folder is published atomically.
QuantizeResult quantize(const std::string& model, const std::string& output_dir,
                        const QuantizeOptions& options = {});

}  // namespace kbit
