// Rounding weights so that the model's outputs on some text change as little as they can.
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
  /// The size of the sample that is drawn from them. Time grows in proportion.
  int calibration_tokens = 16384;
};

struct CalibrationReport {
  std::int64_t tokens = 0;
  /// Those of the same data that were set aside for the two figures below.
  std::int64_t held_out_tokens = 0;
  /// KL from the unquantized model in nats a token: of the result, and with bitsandbytes' encoder.
  double kl = 0;
  double plain_kl = 0;
};

}  // namespace kbit
