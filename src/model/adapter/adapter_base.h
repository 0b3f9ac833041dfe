// What an adapter records of the model that it was trained on.
#pragma once

#include <optional>
#include <string>

#include "formats/repository.h"
#include "kbit/model.h"
#include "model/adapter/fingerprint.h"
#include "model/score_head.h"

namespace kbit {

struct AdapterBase {
  static AdapterBase read(const Repository& adapter);
  /// Writes what PEFT's config has no place for to a file of its own.
  void save_options(const fs::path& folder) const;

  /// Fills in `given` from `weights`, unless it asks for another format or the checkpoint of `base`
  /// has one that those options do not describe.
  LoadOptions as_defaults_for(LoadOptions given, const Architecture& base) const;
  /// The recorded variables of the chat template, updated with `given`.
  std::string template_kwargs_with(const std::string& given) const;
  /// " --quant nf4 --no-double-quant": the options that give `weights` again, but for defaults.
  /// Unless they are `for_shell`, they are spelled as in messages.
  std::string quantization_as_options(bool for_shell = false) const;

  std::string name;
  std::string revision;
  /// The loading options that determined the weights. PEFT does not record them.
  std::optional<LoadOptions> weights;
  /// The variables of the chat template as JSON, or empty.
  std::string chat_template_kwargs;
  Fingerprint fingerprint;
  /// The base's quantization method. No option reproduces a calibrated base: only its checkpoint
  /// does.
  QuantMethod method = QuantMethod::plain;
  /// Whether a merged base was quantized without stochastic rounding, as the first release did.
  bool rounds_to_nearest = false;
  /// LoadPlan::quant_name of a base that was a quantized checkpoint, unless bitsandbytes' made it.
  /// If kbit has no such quantizer, `weights` says `--quant none`.
  std::string checkpoint_format;
  /// See CheckpointFormat::has_folded_scales.
  bool has_folded_scales = false;
  /// Whether the adapter was trained on plain text alone, without the chat template.
  bool is_for_plain_text = false;
  /// An id common to all checkpoints of a run, and to adapters trained further from one. May be
  /// empty.
  std::string lineage;
  /// For a classifier, the labels and the pad token, which PEFT does not record.
  std::optional<ScoreHead> score_head;
};

}  // namespace kbit
