// Writes results to standard output.
#pragma once

#include <cstdint>
#include <exception>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "base/terminal.h"
#include "kbit/train.h"

namespace kbit::cli {

/// The reader of standard output has closed it, as `head` does. The program then ends quietly.
class OutputClosed : public std::exception {};

/// Writes at once, without buffering.
void print(std::string_view text);
/// Writes `result` as one line.
void print_json(const Json& result);
/// Works like `printable`, but keeps tabs and line breaks, and puts `indent` after each break.
std::string printable_lines(std::string_view text, std::string_view indent = {});
/// Returns a line such as "llama 135M, nf4 from bfloat16 (the checkpoint's)".
std::string describe_briefly(const ModelInfo& info);
/// Returns the `model` object of JSON results.
Json describe_as_json(const ModelInfo& info);
/// Returns the line that reports a push, and the `hub_url` of JSON results. `url` may be empty.
std::string describe_push(const std::string& url);
Json hub_url_as_json(const std::string& url);
/// Returns the metrics as one object.
Json describe_as_json(const Metrics& metrics);
/// Returns an object of the figures by name, with their intervals and differences.
Json describe_as_json(const std::vector<Figure>& figures);
/// Returns the `memory` object of training's JSON results.
Json describe_as_json(const TrainingMemory& memory);
/// The result is null on a CPU.
Json describe_as_json(const HostMemory& memory);
std::string describe_briefly(const HostMemory& memory);

}  // namespace kbit::cli
