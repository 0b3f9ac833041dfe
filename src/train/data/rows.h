// The containers that rows come in.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

#include "base/json.h"

namespace kbit::train {

struct RowSink {
  /// Lines count from 1. `row` is an object.
  std::function<void(std::int64_t line, const Json& row)> on_row;
  std::function<void(std::int64_t line, std::string reason)> on_fault;
};

/// Reports every row of a JSON Lines file, in order. Throws an Error for any other kind of file.
void read_rows(const std::filesystem::path& file, const RowSink& sink);

}  // namespace kbit::train
