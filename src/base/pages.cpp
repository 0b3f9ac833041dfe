#include "base/pages.h"

#include <cstdint>

#include <sys/mman.h>

#include "base/error.h"
#include "base/strings.h"

namespace kbit {

Pages::Pages(size_t bytes, Size page_size) : mapped_(bytes + kHugePage), size_(bytes) {
  mapping_ = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping_ == MAP_FAILED) {
    throw system_error("cannot reserve {} of memory", format_bytes(bytes))
        .cure("lower --max-model-len or --max-num-seqs, or raise the process's memory limit");
  }
  const size_t past_boundary = reinterpret_cast<std::uintptr_t>(mapping_) % kHugePage;
  data_ = static_cast<std::byte*>(mapping_) + (kHugePage - past_boundary) % kHugePage;
  if (page_size == Size::huge) madvise(data_, bytes, MADV_HUGEPAGE);
}

Pages::~Pages() {
  munmap(mapping_, mapped_);
}

}  // namespace kbit
