#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace kbit::pytorch {

/// Where a tensor's elements lie in its storage. The offset and the strides count elements, no
/// number is negative, and every extent is at least 1.
struct StridedView {
  std::int64_t offset = 0;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;

  bool fits_in(std::int64_t storage_elements) const;
  /// Whether it is row-major without gaps.
  bool is_contiguous() const;
  /// A row-major copy. The view must fit in `storage`.
  std::vector<std::byte> gather(std::span<const std::byte> storage, size_t element_bytes) const;
};

}  // namespace kbit::pytorch
