#include "model/loading/sharding.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "nn/shard.h"
#include "ops/ops.h"
#include "quant/slicing.h"

namespace kbit {

void check_rank_count(const DecoderSpec& spec, int ranks) {
  const int most = most_ranks(spec);
  if (ranks >= 1 && ranks <= most) return;
  const AttentionShape& shape = spec.layers.front().attention.shape;
  std::vector<int> even;
  for (int count = 1; count <= most; ++count) {
    if (shape.kv_heads % count == 0 || (count % shape.kv_heads == 0 && shape.heads % count == 0))
      even.push_back(count);
  }
  throw error("the model has {} attention heads and MLPs {} wide, which {} ranks cannot share",
              shape.heads, spec.layers.front().mlp.width, ranks)
      .cure("set --tensor-parallel-size between 1 and {}; shares are equal at {}", most,
            fmt::join(even, ", "));
}

void assign_rank(LoadPlan& plan, int rank, int ranks) {
  check_rank_count(plan.spec, ranks);
  plan.rank = rank;
  plan.ranks = ranks;
}

DecoderSpec LoadPlan::own_spec() const {
  return Shard(spec, rank, ranks).spec();
}

std::vector<Slice> slices_of(const LoadPlan& plan, const ModulePlan& module) {
  const Shard shard(plan.spec, plan.rank, plan.ranks);
  std::vector<Slice> slices;
  std::int64_t first = 0;
  for (const ModuleSpec& part : module.parts) {
    Slice slice{part.id, {0, part.rows}, {0, part.cols}, module.format, part.has_bias};
    MatrixFormat& format = slice.format;
    const Split split = plan.ranks > 1 ? split_of(part.id.role) : Split::none;
    if (split == Split::outputs) slice.rows = shard.range_of(part.id);
    if (split == Split::inputs) {
      slice.cols = shard.range_of(part.id);
      slice.has_bias = part.has_bias && plan.rank == 0;
      format.cols = slice.cols.count + (format.is_llm_int8() ? ops::kScaleColumns : 0);
      format.block_size = quant::sliced_block_size(format.block_size, part.cols, slice.cols);
    }
    slice.rows.first += first;
    format.rows = slice.rows.count;
    slices.push_back(slice);
    first += part.rows;
  }
  return slices;
}

}  // namespace kbit
