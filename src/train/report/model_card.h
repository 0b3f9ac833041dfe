// The model card of a finished run.
#pragma once

#include <optional>
#include <string>

#include "model/score_head.h"
#include "train/checkpoint/run_state.h"

namespace kbit::train {

/// What the model card needs besides the run's state.
struct ModelCardInfo {
  /// The value of `--method`.
  std::string method;
  std::string base_model;
  /// The options that quantized the base on load in a way that transformers lacks, if any did.
  std::string own_quantization;
  /// The command line of the run, or empty.
  std::string command;
  /// The step whose adapter the folder holds.
  std::int64_t step = 0;
  bool is_for_plain_text = false;
  bool is_base_multimodal = false;
  std::optional<ScoreHead> score_head;
};

/// Returns the card as Markdown that links to `loss.svg`. It may be published, so it quotes no
/// data.
std::string model_card(const ModelCardInfo& info, const RunState& state);
/// Appends a checksum in a hidden last line, so that a later run can tell if the card was edited.
std::string signed_card(const std::string& card);
bool is_unedited_card(const std::string& text);

}  // namespace kbit::train
