// A decoder's adapters, and which rows of a batch use which.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "nn/spec.h"
#include "ops/adapter.h"

namespace kbit {

using Adapter = std::map<ModuleId, ModuleAdapter>;

/// Consecutive rows of a batch that use the same adapter. Null means the base model.
struct AdapterSegment {
  const Adapter* adapter;
  std::int64_t first_row;
  std::int64_t rows;
};

/// Adds `rows` more rows to the end of `segments`.
void append_rows(std::vector<AdapterSegment>& segments, const Adapter* adapter, std::int64_t rows);

}  // namespace kbit
