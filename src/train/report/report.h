// What a finished run says about itself.
#pragma once

#include <string>
#include <vector>

#include "train/checkpoint/run_state.h"

namespace kbit::train {

struct LossPoint {
  std::int64_t step;
  double loss;
  double accuracy;
};

/// Without the points that are not finite.
std::vector<LossPoint> loss_curve(const RunState& state, bool held_out);
/// An SVG image of both curves.
std::string loss_plot(const RunState& state);

/// What the model card needs beside the run's state.
struct ModelCardInfo {
  std::string base_model;
  /// Whether kbit searched for its codes while loading it, which transformers cannot do.
  bool is_base_searched = false;
  /// Empty if there is none.
  std::string command;
  /// The step whose adapter the folder holds.
  std::int64_t step = 0;
  bool is_for_plain_text = false;
};

/// Markdown, which shows the plot as `loss.svg`. It is made to be published, and quotes no data.
std::string model_card(const ModelCardInfo& info, const RunState& state);
/// With a checksum in a last, hidden line, so that a later run can tell whether it was edited.
std::string signed_card(const std::string& card);
bool is_unedited_card(const std::string& text);

}  // namespace kbit::train
