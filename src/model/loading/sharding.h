// The load plan of one tensor-parallel rank.
#pragma once

#include <map>
#include <vector>

#include "base/range.h"
#include "model/loading/plan.h"
#include "nn/parameters.h"

namespace kbit {

/// Makes `plan` that of one of `ranks` ranks. Throws an Error if the model cannot have so many.
void assign_rank(LoadPlan& plan, int rank, int ranks);
void check_rank_count(const DecoderSpec& spec, int ranks);

/// One rank's shard of each module, looked up by id. Adapters are sharded with it.
class Shard {
 public:
  Shard(const DecoderSpec& whole, int rank, int ranks);

  int rank() const { return rank_; }
  const ModuleSpec& spec_of(ModuleId module) const { return modules_.at(module); }
  const Sharding& sharding_of(ModuleId module) const { return spec_of(module).sharding; }
  /// This rank's outputs of a column-parallel module, or inputs of a row-parallel one.
  std::vector<Range> ranges_of(ModuleId module) const {
    return sharding_of(module).ranges(rank_, ranks_);
  }
  /// The same for a module with one section.
  Range range_of(ModuleId module) const { return ranges_of(module).at(0); }

 private:
  std::map<ModuleId, ModuleSpec> modules_;
  int rank_;
  int ranks_;
};

/// The rank's shard of one part of a module.
struct Slice {
  ModuleId id;
  /// The runs of rows, and the columns, within the whole weight, fused or not.
  std::vector<Range> rows;
  Range cols;
  /// The format may have more columns than `cols`: see ops::with_shared_int8_scale.
  MatrixFormat format;
  bool has_bias;
};

std::vector<Slice> slices_of(const LoadPlan& plan, const ModulePlan& module);
NormShard norm_shard_of(const LoadPlan& plan, const ModuleSpec& norm);

}  // namespace kbit
