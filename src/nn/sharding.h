// Tensor parallelism as in Megatron-LM: which rows or columns of a matrix each rank holds.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/range.h"

namespace kbit {

/// Divides one axis of a matrix among the ranks. Shards need not be equal, and none is larger than
/// rank 0's.
struct Partition {
  std::int64_t size = 0;
  /// Unless 0, the axis consists of this many heads, and is cut only between them. Otherwise it is
  /// cut at multiples of 64, which keeps quantization blocks whole, if it is long enough for that.
  int heads = 0;
  /// The heads form this many equal groups, such as the query heads of one KV head. With more
  /// ranks than groups, several ranks divide a group's heads, or each hold a group of one head.
  int groups = 0;
  /// Without heads: each channel takes this many adjacent places, and the 64 counts channels.
  int channel_size = 1;

  Range range(int rank, int ranks) const;
  /// The largest number of ranks whose ranges do not overlap.
  std::int64_t max_ranks() const { return heads != 0 ? heads : size / channel_size; }
  /// Whether all ranks get the same number of heads.
  bool has_equal_heads(int ranks) const {
    return groups % ranks == 0 || (ranks % groups == 0 && heads % ranks == 0);
  }
};

struct Sharding {
  enum class Kind {
    /// Every rank holds the whole module.
    replicated,
    /// A rank holds some rows of the weight, and computes those outputs. Of a norm, a raw tensor
    /// or a convolution it holds some channels.
    column_parallel,
    /// A rank holds some columns of the weight, and the ranks' outputs are summed. Only rank 0
    /// adds the bias.
    row_parallel,
  };

  Kind kind = Kind::replicated;
  /// The sharded axis. Most modules have one section. A matrix that yields several results, such as
  /// Mamba-2's z, x, B, C and dt, has one for each, and a rank holds its part of each in that
  /// order.
  std::vector<Partition> sections;

  /// The length of the sharded axis.
  std::int64_t size() const;
  /// A rank's part of each section, as positions along the whole axis.
  std::vector<Range> ranges(int rank, int ranks) const;
  bool is_column_parallel() const { return kind == Kind::column_parallel; }
  bool is_row_parallel() const { return kind == Kind::row_parallel; }
};

/// The length of all the ranges together.
std::int64_t total_count(std::span<const Range> ranges);

}  // namespace kbit
