#pragma once

#include <cstdint>
#include <list>
#include <vector>

namespace kbit {

using BlockId = std::int32_t;
inline constexpr BlockId kNoBlock = -1;

/// Allocates the ids of one group's KV cache blocks, or of the recurrent states' slots, with a
/// reference count for each. A free block keeps its contents, so the prefix cache can hand it out
/// again until it is reallocated.
class BlockPool {
 public:
  explicit BlockPool(int blocks);

  int size() const { return static_cast<int>(blocks_.size()); }
  /// The number of free blocks, those in the prefix cache included.
  int available() const { return static_cast<int>(free_.size()); }
  int references(BlockId id) const { return blocks_[id].references; }

  /// Takes the block at the front of the free list.
  BlockId allocate();
  /// Adds a reference to a block, which may be free.
  void acquire(BlockId id);
  /// Drops a reference. A freed block that is `worth_keeping` goes to the back of the free list, so
  /// eviction is LRU. Any other goes to the front, which keeps resident memory small.
  void release(BlockId id, bool worth_keeping);

 private:
  struct Block {
    int references = 0;
    /// Its entry in `free_` or `used_`. Moving that between the lists allocates nothing.
    std::list<BlockId>::iterator entry;
  };

  std::vector<Block> blocks_;
  std::list<BlockId> free_;
  std::list<BlockId> used_;
};

}  // namespace kbit
