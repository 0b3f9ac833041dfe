// Writes a fine-tune as one checkpoint, or as a GGUF file. Both stream a few rows at a
// time, and neither needs the model in memory.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "kbit/calibration.h"
#include "kbit/model.h"
#include "kbit/publish.h"

namespace kbit {

struct MergeOptions : LoadOptions, PushOptions {
  /// What the adapter is added to: "dequantized", the base as the adapter was trained on it, or
  /// "original", the base before it was quantized.
  std::string into = "dequantized";
  /// "float32", "bfloat16" or "float16". "auto" is the checkpoint's type, unless that would round
  /// much of the update away; then it is float32.
  std::string output_dtype = "auto";
  /// Quantizes the result as the base was.
  bool requantize = false;
  /// Max bytes in each file. A larger tensor gets a shard of its own.
  std::uint64_t max_shard_size = 5'000'000'000;
  bool overwrite = false;
};

struct MergeResult {
  /// The size of the tensors written.
  std::uint64_t bytes = 0;
  /// ‖written − (base + update)‖ / ‖update‖ over the adapted weights, the base being what the
  /// adapter was trained on. 0 if nothing is adapted.
  double drift = 0;
  /// The type of the weights that are not quantized.
  std::string dtype;
  double seconds = 0;
  /// ⟨written − base, update⟩ / ‖update‖²: 1 is the whole fine-tune. Absent without an update.
  std::optional<double> kept;
  /// ‖written − (base + update)‖ / ‖base + update‖ over the adapted weights, if there are any.
  std::optional<double> noise;
  /// The address of the repository that the result was pushed to, or empty.
  std::string hub_url;
};

/// Writes base plus adapter as one checkpoint, with its config, tokenizer and chat template.
/// Without an adapter it dequantizes a quantized checkpoint. The folder is published atomically.
MergeResult merge(const std::string& model, const std::string& output_dir,
                  const MergeOptions& options = {});

struct ExportOptions : LoadOptions, CalibrationOptions, PushOptions {
  /// "f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q4_k_m" or "q4_0". Empty means "q8_0", a GGUF
  /// base's own types, or "f16" with `adapter_only`.
  std::string type;
  /// The base to merge into, as in MergeOptions.
  std::string into = "dequantized";
  /// Writes the adapter alone, as a GGUF LoRA.
  bool adapter_only = false;
  bool overwrite = false;
};

struct ExportResult {
  /// The size of the GGUF file.
  std::uint64_t bytes = 0;
  /// The error relative to the update, as in MergeResult.
  double drift = 0;
  std::string type;
  /// The path of the file for `ollama create`.
  std::string modelfile;
  double seconds = 0;
  /// These are as in MergeResult. The noise leaves out the errors that calibration cancels.
  std::optional<double> kept;
  std::optional<double> noise;
  /// For an adapter alone: the GGUF file of its base, or the name that its Modelfile expects.
  std::string base;
  /// The address of the repository that the result was pushed to, or empty.
  std::string hub_url;
};

/// Writes a model, or base plus adapter, to `output_file` (NAME.gguf) for llama.cpp, and
/// NAME.Modelfile for Ollama. Each is published atomically.
ExportResult export_gguf(const std::string& model, const std::string& output_file,
                         const ExportOptions& options = {});

}  // namespace kbit
