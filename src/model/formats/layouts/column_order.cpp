#include "model/formats/layouts/column_order.h"

#include <algorithm>

#include <fmt/format.h>

#include "base/arithmetic.h"
#include "model/formats/layouts/scales.h"

namespace kbit {

std::vector<std::int32_t> claim_column_order(TensorClaims& claims, const std::string& name,
                                             std::int64_t cols, int group_size) {
  if (!claims.has(name)) return {};
  const StoredTensor& tensor = claims.claim(name, DType::int32, {cols});
  std::vector<std::int32_t> groups(cols);
  tensor.file->copy(tensor.bytes, groups.data());
  // compressed-tensors fills the tensor with -1 until a quantizer sets it.
  if (std::ranges::count(groups, -1) == cols) return {};

  std::vector<std::int64_t> filled(divide_up(cols, group_size));
  std::vector<std::int32_t> order(cols);
  for (std::int32_t col = 0; col < cols; ++col) {
    const std::int64_t group = groups[col];
    if (group < 0 || group >= std::ssize(filled)) {
      throw damaged_tensor(
          tensor, fmt::format("the group index {}, and there are {} groups", group, filled.size()));
    }
    const std::int64_t size = std::min<std::int64_t>(group_size, cols - group * group_size);
    if (filled[group] == size)
      throw damaged_tensor(tensor, fmt::format("more than {} columns of group {}", size, group));
    order[group * group_size + filled[group]++] = col;
  }
  if (std::ranges::is_sorted(groups)) return {};
  return order;
}

void sort_columns(std::span<const std::int32_t> order, std::int64_t rows, std::uint8_t* codes) {
  if (order.empty()) return;
  std::vector<std::uint8_t> unsorted(order.size());
  const std::uint8_t* from = unsorted.data();
  for (std::int64_t row = 0; row < rows; ++row, codes += order.size()) {
    std::copy_n(codes, order.size(), unsorted.begin());
    for (size_t i = 0; i < order.size(); ++i) codes[i] = from[order[i]];
  }
}

}  // namespace kbit
