#pragma once

#include <cstddef>
#include <memory>
#include <span>

namespace kbit {

/// `bytes` of memory to read, which hold `block` over and over. As with a mapped file, only the
/// pages that are touched become resident. A block that is repeated must be whole pages.
std::shared_ptr<const std::byte> repeated_pages(std::span<const std::byte> block, size_t bytes);

}  // namespace kbit
