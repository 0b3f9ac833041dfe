// The load plan of one tensor-parallel rank.
#pragma once

#include "base/range.h"
#include "model/loading/plan.h"

namespace kbit {

/// Makes `plan` that of one of `ranks` ranks. Throws an Error if the model cannot have so many.
void assign_rank(LoadPlan& plan, int rank, int ranks);
void check_rank_count(const DecoderSpec& spec, int ranks);

/// What the plan's rank holds of one part of a linear module.
struct Slice {
  ModuleId id;
  /// Within the whole of the module, fused or not.
  Range rows;
  Range cols;
  /// It may have more columns: see ops::with_shared_int8_scale.
  MatrixFormat format;
  bool has_bias;
};

std::vector<Slice> slices_of(const LoadPlan& plan, const ModulePlan& module);

}  // namespace kbit
