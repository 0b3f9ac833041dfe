#include "text/tokenizer/merge_queue.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace kbit::text {

void MergeQueue::start(size_t length) {
  constexpr size_t kLongRun = 2048;
  rank_ = length < kLongRun ? std::numeric_limits<std::int32_t>::max() : -1;
}

void MergeQueue::push(Item item) {
  if (item.rank <= rank_) return heap_.push(item);
  std::vector<std::int32_t>& positions = waiting_[item.rank];
  if (positions.empty()) waiting_ranks_.push(item.rank);
  positions.push_back(item.position);
}

std::optional<MergeQueue::Item> MergeQueue::pop() {
  if (heap_.empty() && positions_.empty()) {
    if (waiting_ranks_.empty()) return {};
    take_next_rank();
  }
  if (positions_.empty() || (!heap_.empty() && heap_.top() < Item{rank_, positions_.back()})) {
    const Item item = heap_.top();
    heap_.pop();
    return item;
  }
  const Item item{rank_, positions_.back()};
  positions_.pop_back();
  return item;
}

void MergeQueue::take_next_rank() {
  rank_ = waiting_ranks_.top();
  waiting_ranks_.pop();
  positions_ = std::move(waiting_.extract(rank_).mapped());
  // The positions often arrive already sorted.
  if (!std::ranges::is_sorted(positions_)) std::ranges::sort(positions_);
  std::ranges::reverse(positions_);
}

}  // namespace kbit::text
