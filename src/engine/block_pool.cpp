#include "engine/block_pool.h"

#include "base/error.h"

namespace kbit {

BlockPool::BlockPool(int blocks) : blocks_(blocks) {
  for (BlockId id = 0; id < blocks; ++id) blocks_[id].entry = free_.insert(free_.end(), id);
}

BlockId BlockPool::allocate() {
  KBIT_CHECK(!free_.empty());
  const BlockId id = free_.front();
  acquire(id);
  return id;
}

void BlockPool::acquire(BlockId id) {
  if (blocks_[id].references++ == 0) used_.splice(used_.end(), free_, blocks_[id].entry);
}

void BlockPool::release(BlockId id, bool worth_keeping) {
  Block& block = blocks_[id];
  KBIT_CHECK(block.references > 0);
  if (--block.references == 0)
    free_.splice(worth_keeping ? free_.end() : free_.begin(), used_, block.entry);
}

}  // namespace kbit
