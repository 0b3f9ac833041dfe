#include "formats/pytorch/strided.h"

#include <cstring>

#include "base/interrupt.h"

namespace kbit::pytorch {

bool StridedView::fits_in(std::int64_t storage_elements) const {
  // Subtracting from the room that is left cannot overflow, as adding up the reach could.
  std::int64_t room = storage_elements - 1 - offset;
  if (room < 0) return false;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const std::int64_t steps = shape[axis] - 1;
    if (steps > 0 && strides[axis] > room / steps) return false;
    room -= steps * strides[axis];
  }
  return true;
}

bool StridedView::is_contiguous() const {
  std::int64_t expected = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] > 1 && strides[axis] != expected) return false;
    expected *= shape[axis];
  }
  return true;
}

std::vector<std::byte> StridedView::gather(std::span<const std::byte> storage,
                                           size_t element_bytes) const {
  constexpr size_t kBytesBetweenChecks = 1 << 20;
  size_t bytes = element_bytes;
  for (const std::int64_t extent : shape) bytes *= extent;
  std::vector<std::byte> copy(bytes);

  std::vector<std::int64_t> index(shape.size());
  std::int64_t source = offset;
  for (size_t target = 0; target < bytes; target += element_bytes) {
    if (target % kBytesBetweenChecks == 0) check_interrupt();
    std::memcpy(&copy[target], &storage[source * element_bytes], element_bytes);
    for (size_t axis = shape.size(); axis-- > 0;) {
      if (++index[axis] < shape[axis]) {
        source += strides[axis];
        break;
      }
      source -= (shape[axis] - 1) * strides[axis];
      index[axis] = 0;
    }
  }
  return copy;
}

}  // namespace kbit::pytorch
