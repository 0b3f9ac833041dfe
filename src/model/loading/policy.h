#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kbit/model.h"
#include "model/formats/quant_config.h"
#include "model/loading/module_selectors.h"
#include "nn/spec.h"

namespace kbit {

/// Whether a module is quantized, and why.
struct ModuleTreatment {
  enum class Kind { quantize, leave, keep_in_fp32 };

  Kind kind;
  std::string reason;
};

/// The quantization policy: the loading options, checked against one another and normalized once.
/// It alone decides how a module is stored, unless the checkpoint is already quantized.
class QuantPolicy {
 public:
  explicit QuantPolicy(const LoadOptions& options);
  /// A policy that keeps the weights as they are stored, and computes in float32.
  static QuantPolicy as_stored();
  /// Makes `--quant none` the default. Returns false, and changes nothing, if an option asks for
  /// quantization.
  bool default_to_none();
  /// This policy for a checkpoint that is already quantized as `config` says.
  QuantPolicy under(const QuantConfig& config) const;

  const std::optional<Quantization>& quantization() const { return quantization_; }
  /// The block size that the user chose, if any.
  std::optional<int> asked_block_size() const { return asked_.block_size; }
  /// The type that weights are cast to first, unless that is left to the checkpoint.
  std::optional<DType> dtype() const { return dtype_; }
  Compute compute() const { return compute_; }
  bool dummy_weights() const { return dummy_weights_; }
  bool quantizes_head() const { return quantize_head_; }
  /// Notes on effects of these options that the user may not expect.
  const std::vector<std::string>& notes() const { return notes_; }
  /// Whether a list of modules to leave unquantized matches this path.
  bool lists(std::string_view module) const;

  /// The options that give the same weights again, where this policy led to `actual`.
  LoadOptions weight_options(const std::optional<Quantization>& actual) const;

  /// `name` is the module's path.
  ModuleTreatment choose(const ModuleSpec& module, std::string_view name) const;

  /// A warning for each name from the user that matches none of `modules`.
  std::vector<std::string> unmatched_names(const std::vector<std::string>& modules) const;
  /// The options that a checkpoint already quantized as `actual` overrules.
  std::vector<std::string> overruled_by(const Quantization& actual) const;

 private:
  /// The options that the user gave explicitly.
  struct Asked {
    std::string quant;
    std::optional<bool> double_quant;
    std::optional<int> block_size;
    std::optional<float> int8_threshold;
    std::string compute_dtype;
    std::optional<bool> load_in_4bit;
    std::optional<bool> search;
  };

  void merge_config(const std::string& json_or_file);
  void settle_quantization();

  Asked asked_;
  std::optional<Quantization> quantization_;
  std::optional<DType> dtype_;
  Compute compute_ = Compute::fast;
  bool dummy_weights_;
  bool quantize_head_;
  bool quantize_sensitive_;
  ModuleSelectors skipped_;
  ModuleSelectors kept_;
  std::vector<std::string> notes_;
};

std::string_view name_of(Compute compute);

}  // namespace kbit
