// A decoder's adapters, and which rows of a batch use which.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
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

/// Returns a copy of a trained adapter that keeps its present values. It has no gradients, but is
/// computed as a trained one is, and so gives the same bits. It must be prepared.
std::shared_ptr<Adapter> snapshot_of(const Adapter& adapter);

/// Adds `rows` more rows to the end of `segments`.
void append_rows(std::vector<AdapterSegment>& segments, const Adapter* adapter, std::int64_t rows);

}  // namespace kbit
