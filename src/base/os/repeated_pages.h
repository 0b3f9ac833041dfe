#pragma once

#include <cstddef>
#include <memory>
#include <span>

namespace kbit {

/// Maps `bytes` of read-only memory that repeat `block`. As with a mapped file, only the pages that
/// are touched become resident. If `block` has to repeat, its size must be a multiple of the page
/// size.
std::shared_ptr<const std::byte> repeated_pages(std::span<const std::byte> block, size_t bytes);

}  // namespace kbit
