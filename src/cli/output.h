// Results, on standard output.
#pragma once

#include <cstdint>
#include <exception>
#include <string>
#include <string_view>

#include "base/json.h"
#include "kbit/train.h"

namespace kbit::cli {

/// Whoever read standard output has gone, as `head` does. The program ends quietly.
class OutputClosed : public std::exception {};

/// Writes at once, without buffering.
void print(std::string_view text);
/// Writes `result` as one line.
void print_json(const Json& result);
/// `text` with its control characters escaped, so that a stranger's file cannot steer the terminal.
std::string printable(std::string_view text);
/// The same, but with its line breaks, each followed by `indent`, and its tabs.
std::string printable_lines(std::string_view text, std::string_view indent = {});
/// "llama 135M, nf4 from bfloat16 (the checkpoint's)".
std::string describe_briefly(const ModelInfo& info);
/// The `model` object that goes with a measurement.
Json describe_as_json(const ModelInfo& info);
/// The `memory` object of training.
Json describe_as_json(const TrainingMemory& memory);

}  // namespace kbit::cli
