#include "nn/head_norm.h"

#include "ops/ops.h"

namespace kbit {

Value normalize_each_head(const Normalization& norm, const Value& x, const Mode& mode) {
  // A segment counts tokens, so it must be cut out before the heads become rows.
  if (!mode.segments.empty() && norm.is_adapted(mode)) {
    return mode.per_segment([&](const AdapterSegment& segment, const Mode& own) {
      return normalize_each_head(norm, rows_of(x, segment), own);
    });
  }
  const Value heads = ops::reshape(mode.tape, x, norm.frozen().weight.cols());
  return ops::reshape(mode.tape, norm(heads, mode), x.data.cols());
}

}  // namespace kbit
