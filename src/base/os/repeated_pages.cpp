#include "base/os/repeated_pages.h"

#include <algorithm>
#include <new>

#include <sys/mman.h>

#include "base/error.h"
#include "base/files.h"

namespace kbit {

std::shared_ptr<const std::byte> repeated_pages(std::span<const std::byte> block, size_t bytes) {
  const Descriptor file(memfd_create("kbit-repeated", MFD_CLOEXEC));
  if (file.get() < 0) throw system_error("cannot make a file in memory");
  file.write_all(block, "a file in memory");
  void* range = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (range == MAP_FAILED) throw std::bad_alloc();
  const std::shared_ptr<std::byte> memory(static_cast<std::byte*>(range),
                                          [bytes](std::byte* start) { munmap(start, bytes); });
  for (size_t at = 0; at < bytes; at += block.size()) {
    if (mmap(memory.get() + at, std::min(block.size(), bytes - at), PROT_READ,
             MAP_SHARED | MAP_FIXED, file.get(), 0) == MAP_FAILED) {
      throw std::bad_alloc();
    }
  }
  return memory;
}

}  // namespace kbit
