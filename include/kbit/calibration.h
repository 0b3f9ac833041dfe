// GPTQ-style calibration: rounds weights so that the model's outputs on some text change least.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kbit/train.h"

namespace kbit {

/// Rows are read as in training, but every token counts, and a row that is longer than `max_length`
/// (512 by default) is cut into windows.
struct CalibrationOptions : RowFormat {
  /// Plain text, or any files that training takes. Without any, nothing is calibrated.
  std::vector<std::string> calibration_data;
  /// The size of the sample that is drawn from that data. Time grows in proportion.
  int calibration_tokens = 16384;
};

struct CalibrationReport {
  std::int64_t tokens = 0;
  /// The tokens that were held out of calibration to measure `kl` and `plain_kl`.
  std::int64_t held_out_tokens = 0;
  /// The KL divergence from the unquantized model in nats per token: of the result, and of
  /// round-to-nearest.
  double kl = 0;
  double plain_kl = 0;
};

}  // namespace kbit
