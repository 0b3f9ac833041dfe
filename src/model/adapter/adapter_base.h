// What an adapter records of the model that it was trained on.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "formats/repository.h"
#include "kbit/model.h"
#include "model/plan.h"

namespace kbit {

struct AdapterBase {
  static AdapterBase read(const Repository& adapter);
  /// Writes what PEFT's config has no place for to a file of its own.
  void save_options(const fs::path& folder) const;

  /// `given`, with `weights` as its defaults unless it asks for another format.
  LoadOptions as_defaults_for(LoadOptions given) const;
  /// The recorded variables of the chat template, updated with `given`.
  std::string template_kwargs_with(const std::string& given) const;
  /// " --quant nf4 --no-double-quant": the options that give `weights` again, but for defaults.
  std::string quantization_as_options() const;
  /// A warning for each way in which the model in use is not the recorded one.
  std::vector<std::string> differences_from(const AdapterBase& in_use) const;

  std::string name;
  std::string revision;
  /// Those of the loading options that decided the weights. PEFT does not record them.
  std::optional<LoadOptions> weights;
  /// JSON, or empty.
  std::string chat_template_kwargs;
  /// Empty if unknown.
  std::string fingerprint;
  /// No option gives a calibrated base again: only its checkpoint does.
  Encoder encoder = Encoder::plain;
};

/// Tells models of one shape apart, wherever they lie and however they are quantized, by the
/// weights of their norms. Merging may leave those as they were, and so counts by itself. Empty for
/// a plan without tensors.
std::string fingerprint_of(const LoadPlan& plan, bool is_merged);

}  // namespace kbit
