#include "backend/arena.h"

#include <algorithm>
#include <list>
#include <memory_resource>
#include <vector>

#include <sys/mman.h>

#include "base/os/sanitizer.h"
#include "base/pages.h"

namespace kbit {

struct ArenaGap {
  std::byte* begin;
  std::byte* end;
};

class ArenaChunk {
 public:
  ArenaChunk(std::shared_ptr<std::byte> memory, size_t bytes)
      : memory_(std::move(memory)), bytes_(bytes) {
    gaps_.reserve(256);
    gaps_.push_back({memory_.get(), memory_.get() + bytes});
    ASAN_POISON_MEMORY_REGION(memory_.get(), bytes);
  }
  ArenaChunk(const ArenaChunk&) = delete;
  ArenaChunk& operator=(const ArenaChunk&) = delete;
  // NOLINTNEXTLINE(modernize-use-equals-default): it is not empty under a sanitizer.
  ~ArenaChunk() { ASAN_UNPOISON_MEMORY_REGION(memory_.get(), bytes_); }

  bool is_free() const { return !gaps_.empty() && gaps_[0].begin + bytes_ == gaps_[0].end; }

  /// For host memory: takes the whole huge pages of the gaps out of the resident set.
  void release_gaps() const {
    constexpr auto kUnit = static_cast<std::ptrdiff_t>(Pages::kHugePage);
    for (const auto [begin, end] : gaps_) {
      const std::ptrdiff_t first = (begin - memory_.get() + kUnit - 1) / kUnit * kUnit;
      const std::ptrdiff_t last = (end - memory_.get()) / kUnit * kUnit;
      if (first < last) madvise(memory_.get() + first, last - first, MADV_DONTNEED);
    }
  }

  /// Returns null if there is no room.
  std::byte* take(std::ptrdiff_t bytes) {
    const auto gap =
        std::ranges::find_if(gaps_, [&](ArenaGap g) { return g.end - g.begin >= bytes; });
    if (gap == gaps_.end()) return nullptr;
    std::byte* begin = gap->begin;
    gap->begin += bytes;
    if (gap->begin == gap->end) gaps_.erase(gap);
    return begin;
  }

  void give_back(ArenaGap freed) {
    auto next = std::ranges::lower_bound(gaps_, freed.begin, {}, &ArenaGap::begin);
    if (next != gaps_.end() && next->begin == freed.end) {
      freed.end = next->end;
      next = gaps_.erase(next);
    }
    if (next != gaps_.begin() && next[-1].end == freed.begin) {
      next[-1].end = freed.end;
    } else {
      gaps_.insert(next, freed);
    }
  }

 private:
  std::shared_ptr<std::byte> memory_;
  size_t bytes_;
  /// The free ranges, sorted by address and never adjacent.
  std::vector<ArenaGap> gaps_;
};

namespace {

/// Takes the control blocks of shared pointers from a pool, and keeps the pool's owner alive.
template <class T>
struct PoolAllocator {
  using value_type = T;

  explicit PoolAllocator(std::shared_ptr<std::pmr::memory_resource> source)
      : pool(std::move(source)) {}
  template <class Other>
  PoolAllocator(const PoolAllocator<Other>& other) : pool(other.pool) {}

  T* allocate(size_t count) { return static_cast<T*>(pool->allocate(count * sizeof(T))); }
  void deallocate(T* memory, size_t count) { pool->deallocate(memory, count * sizeof(T)); }
  bool operator==(const PoolAllocator&) const = default;

  std::shared_ptr<std::pmr::memory_resource> pool;
};

}  // namespace

struct Arena::State {
  std::list<ArenaChunk> chunks;
  std::pmr::unsynchronized_pool_resource pool;
  /// On a device, work that is still queued may use memory that has been given back.
  bool is_on_host = false;
};

Arena::Arena(size_t min_chunk_bytes)
    : Arena(
          [](size_t bytes) {
            const auto pages = std::make_shared<Pages>(bytes, Pages::Size::huge);
            return std::shared_ptr<std::byte>(pages, pages->data());
          },
          min_chunk_bytes, 64) {
  state_->is_on_host = true;
}

Arena::Arena(Source source, size_t min_chunk_bytes, size_t alignment)
    : source_(std::move(source)),
      min_chunk_bytes_(min_chunk_bytes),
      alignment_(alignment),
      state_(std::make_shared<State>()) {}

void Arena::trim() {
  state_->chunks.remove_if([](const ArenaChunk& chunk) { return chunk.is_free(); });
  if (!state_->is_on_host) return;
  for (const ArenaChunk& chunk : state_->chunks) chunk.release_gaps();
}

std::shared_ptr<std::byte> Arena::take(size_t bytes) {
  const size_t size = (bytes / alignment_ + 1) * alignment_;
  std::list<ArenaChunk>& chunks = state_->chunks;
  for (auto next = chunks.begin();; ++next) {
    if (next == chunks.end()) {
      const size_t chunk_bytes = std::max(size, min_chunk_bytes_);
      std::shared_ptr<std::byte> fresh = source_(chunk_bytes);
      if (!fresh) return nullptr;
      next = chunks.emplace(next, std::move(fresh), chunk_bytes);
    }
    ArenaChunk& chunk = *next;
    std::byte* memory = chunk.take(static_cast<std::ptrdiff_t>(size));
    if (memory == nullptr) continue;
    ASAN_UNPOISON_MEMORY_REGION(memory, bytes);
    const auto give_back = [&chunk, size, is_on_host = state_->is_on_host](std::byte* begin) {
      if (is_on_host) {
        ASAN_POISON_MEMORY_REGION(begin, size);
      }
      chunk.give_back({begin, begin + size});
    };
    return {memory, give_back, PoolAllocator<std::byte>({state_, &state_->pool})};
  }
}

}  // namespace kbit
