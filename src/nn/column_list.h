// Builds the lists of columns that ops::gather_columns takes.
#pragma once

#include <cstdint>
#include <vector>

#include "backend/device.h"
#include "base/range.h"

namespace kbit {

class ColumnList {
 public:
  ColumnList& add(Range columns) {
    for (std::int64_t column = columns.first; column < columns.end(); ++column)
      columns_.push_back(static_cast<std::int32_t>(column));
    return *this;
  }
  /// Adds `columns` of each of `heads` heads, which start `stride` columns apart.
  ColumnList& add_strided(Range columns, int heads, std::int64_t stride) {
    for (int head = 0; head < heads; ++head) add({columns.first + head * stride, columns.count});
    return *this;
  }
  /// Adds columns that are gathered as zeros.
  ColumnList& add_zeros(std::int64_t count) {
    columns_.resize(columns_.size() + count, -1);
    return *this;
  }

  Tensor upload(Device& device) const { return device.upload(columns_); }

 private:
  std::vector<std::int32_t> columns_;
};

}  // namespace kbit
