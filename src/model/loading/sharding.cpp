#include "model/loading/sharding.h"

#include <algorithm>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "ops/ops.h"
#include "quant/slicing.h"

namespace kbit {

void check_rank_count(const DecoderSpec& spec, int ranks) {
  // Every rank needs a part of the vocabulary, and of each sum that the ranks compute together.
  Partition narrowest{spec.vocab_size};
  std::vector<Partition> by_heads;
  for (const ModuleSpec& module : modules_of(spec)) {
    if (!module.sharding.is_row_parallel()) continue;
    const Partition& inputs = module.sharding.sections.front();
    if (inputs.max_ranks() < narrowest.max_ranks()) narrowest = inputs;
    if (inputs.heads != 0) by_heads.push_back(inputs);
  }
  const std::int64_t most = narrowest.max_ranks();
  if (ranks >= 1 && ranks <= most) return;
  std::vector<int> even;
  for (int count = 1; count <= most; ++count) {
    const auto is_even = [&](const Partition& heads) { return heads.has_equal_heads(count); };
    if (std::ranges::all_of(by_heads, is_even)) even.push_back(count);
  }
  throw error("the model has a layer with {} {}, which cannot be split across {} ranks", most,
              narrowest.heads != 0 ? "attention heads" : "channels", ranks)
      .cure("set --tensor-parallel-size between 1 and {}; shards are equal at {}", most,
            fmt::join(even, ", "));
}

void assign_rank(LoadPlan& plan, int rank, int ranks) {
  check_rank_count(plan.spec, ranks);
  plan.rank = rank;
  plan.ranks = ranks;
}

Shard::Shard(const DecoderSpec& whole, int rank, int ranks) : rank_(rank), ranks_(ranks) {
  for (const ModuleSpec& module : modules_of(whole)) modules_.emplace(module.id, module);
}

std::vector<Slice> slices_of(const LoadPlan& plan, const ModulePlan& module) {
  std::vector<Slice> slices;
  std::int64_t first = 0;
  for (const ModuleSpec& part : module.parts) {
    Slice slice{part.id, {{0, part.rows}}, {0, part.cols}, module.format, part.has_bias};
    MatrixFormat& format = slice.format;
    // Each absorbed head is a small matrix, which would have to permute its own input.
    if (part.absorbed_key_dim > 0) format.scheme = quant::without_permutation(format.scheme);
    if (plan.ranks > 1 && !part.sharding.sections.empty()) {
      const std::vector<Range> own = part.sharding.ranges(plan.rank, plan.ranks);
      if (part.sharding.is_column_parallel() && !part.is_vector()) {
        slice.rows = own;
      } else {
        slice.cols = own.front();
      }
      if (part.sharding.is_row_parallel()) {
        slice.has_bias = part.has_bias && plan.rank == 0;
        format.cols = slice.cols.count + (format.is_llm_int8() ? ops::kScaleColumns : 0);
      }
      format.scheme = quant::sliced_scheme(format.scheme, part.cols, slice.cols);
    }
    for (Range& run : slice.rows) run.first += first;
    format.rows = total_count(slice.rows);
    slices.push_back(std::move(slice));
    first += part.rows;
  }
  return slices;
}

NormShard norm_shard_of(const LoadPlan& plan, const ModuleSpec& norm) {
  const Partition& channels = norm.sharding.sections.front();
  NormShard shard{.own = channels.range(plan.rank, plan.ranks),
                  .channels = channels.size,
                  .group_size = channels.size / norm.norm_groups};
  for (int rank = 0; rank < plan.ranks; ++rank) {
    const Range range = channels.range(rank, plan.ranks);
    shard.splits_groups |=
        range.first % shard.group_size != 0 || range.count % shard.group_size != 0;
    shard.is_copy |= rank < plan.rank && range == shard.own;
  }
  return shard;
}

}  // namespace kbit
