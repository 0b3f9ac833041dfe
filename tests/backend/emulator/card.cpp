#include "backend/emulator/card.h"

#include <array>
#include <cstring>
#include <fstream>

#include <sys/mman.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/os/machine.h"
#include "base/os/sanitizer.h"

namespace kbit::emulator {
namespace {

constexpr size_t kSpaceBytes = size_t{64} << 30;
/// Between allocations. It is also their alignment.
constexpr std::int64_t kGapBytes = 4096;

size_t span_of(size_t bytes) {
  return round_up(static_cast<std::int64_t>(bytes), kGapBytes) + kGapBytes;
}

}  // namespace

Card& Card::number(int index) {
  static std::array<Card, kCount> cards;
  return cards.at(index);
}

Card*& Card::current() {
  thread_local Card* card = &number(0);
  return card;
}

const char*& broken_rule() {
  thread_local const char* rule = "";
  return rule;
}

Card::Card()
    : space_(static_cast<std::byte*>(mmap(nullptr, kSpaceBytes, PROT_NONE,
                                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))) {
  KBIT_CHECK(space_ != MAP_FAILED);
}

void* Card::allocate(size_t bytes, bool is_managed) {
  if (!is_managed && bytes > free_bytes()) return nullptr;
  std::byte* memory = space_;
  for (const auto& [start, other] : allocations_) {
    if (memory + span_of(bytes) <= start) break;
    memory = const_cast<std::byte*>(start) + span_of(other.bytes);
  }
  allocations_[memory] = {bytes, is_managed};
  used_bytes_ += is_managed ? 0 : bytes;
  if (used_bytes_ > peak_bytes_) {
    peak_bytes_ = used_bytes_;
    if (const auto report = environment("KBIT_EMULATED_REPORT"))
      std::ofstream(*report) << peak_bytes_;
  }
  ASAN_UNPOISON_MEMORY_REGION(memory, span_of(bytes));
  // Pools ask for far more than tests use.
  const size_t filled = std::min<size_t>(span_of(bytes), 2 << 20);
  mprotect(memory, filled, PROT_READ | PROT_WRITE);
  std::memset(memory, 0xFF, filled);
  mprotect(memory, filled, PROT_NONE);
  ASAN_POISON_MEMORY_REGION(memory + bytes, span_of(bytes) - bytes);
  return memory;
}

bool Card::release(void* memory) {
  const auto found = allocations_.find(static_cast<std::byte*>(memory));
  if (found == allocations_.end()) return false;
  const auto [bytes, is_managed] = found->second;
  used_bytes_ -= is_managed ? 0 : bytes;
  madvise(memory, span_of(bytes), MADV_DONTNEED);
  ASAN_POISON_MEMORY_REGION(memory, span_of(bytes));
  allocations_.erase(found);
  return true;
}

bool Card::holds(const void* memory, size_t bytes) const {
  const auto* start = static_cast<const std::byte*>(memory);
  auto owner = allocations_.upper_bound(start);
  if (owner == allocations_.begin()) return false;
  --owner;
  return start + bytes <= owner->first + owner->second.bytes;
}

void Card::protect(int access) const {
  if (allocations_.empty()) return;
  const auto& [start, last] = *allocations_.rbegin();
  KBIT_CHECK(mprotect(space_, start - space_ + span_of(last.bytes), access) == 0);
}

void Card::run(EmulatedStream& stream, size_t steps) {
  if (stream.started >= steps) return;
  protect(PROT_READ | PROT_WRITE);
  stream.advance_to(steps);
  protect(PROT_NONE);
}

}  // namespace kbit::emulator
