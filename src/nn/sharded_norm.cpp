#include "nn/sharded_norm.h"

#include "base/range.h"
#include "nn/column_list.h"

namespace kbit {

ShardedNorm::ShardedNorm(const DecoderSpec& spec, const Parameters& parameters, ModuleId id,
                         Group& ranks)
    : weighted_(spec, parameters, id), ranks_(&ranks) {
  if (!weighted_) return;
  shard_ = parameters.norm_shards.at(id);
  Backend& backend = *parameters.backend;
  group_.emplace(backend, shard_.group_size, weighted_.frozen().epsilon);
  if (!shard_.splits_groups) return;

  // Only the first holder of a channel adds it to the sum over the ranks.
  const Range added{shard_.own.first, shard_.is_copy ? 0 : shard_.own.count};
  spread_ = ColumnList()
                .add_zeros(added.first)
                .add({0, added.count})
                .add_zeros(shard_.channels - added.end())
                .upload(backend);
  own_ = ColumnList().add(shard_.own).upload(backend);
}

Value ShardedNorm::operator()(const Value& x, const Mode& mode) const {
  if (!shard_.splits_groups) {
    if (shard_.own.count == shard_.group_size) return weighted_(x, mode);
    return apply_weight(normalize_groups(x, mode), mode);
  }
  Tape& tape = mode.tape;
  const Value whole = ops::all_reduce_sum(tape, ops::gather_columns(tape, x, spread_), *ranks_);
  return apply_weight(ops::gather_columns(tape, normalize_groups(whole, mode), own_), mode);
}

Value ShardedNorm::normalize_groups(const Value& x, const Mode& mode) const {
  const Value groups = ops::reshape(mode.tape, x, shard_.group_size);
  return ops::reshape(mode.tape, (*group_)(groups, {mode.tape}), x.data.cols());
}

Value ShardedNorm::apply_weight(const Value& x, const Mode& mode) const {
  if (!mode.segments.empty() && weighted_.is_adapted(mode)) {
    return mode.per_segment([&](const AdapterSegment& segment, const Mode& own) {
      return apply_weight(rows_of(x, segment), own);
    });
  }
  return ops::scale_columns(mode.tape, x, weighted_.weight(mode));
}

}  // namespace kbit
