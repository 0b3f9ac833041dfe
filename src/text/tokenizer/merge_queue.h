#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <queue>
#include <unordered_map>
#include <vector>

namespace kbit::text {

/// A priority queue of BPE merge candidates: lowest rank first, and then leftmost.
///
/// One heap for a megabyte of text would miss the CPU cache at every step. So for a long input,
/// each rank has a list that is walked from left to right, and the heap takes only later arrivals.
class MergeQueue {
 public:
  struct Item {
    std::int32_t rank;
    std::int32_t position;

    auto operator<=>(const Item&) const = default;
  };

  /// Prepares an empty queue for a run of `length` tokens.
  void start(size_t length);
  void push(Item item);
  std::optional<Item> pop();

 private:
  template <class T>
  using MinHeap = std::priority_queue<T, std::vector<T>, std::greater<>>;

  void take_next_rank();

  /// The current rank and its positions, with the leftmost at the back.
  std::int32_t rank_ = 0;
  std::vector<std::int32_t> positions_;
  /// The items of the current rank or a lower one.
  MinHeap<Item> heap_;
  /// The positions of each higher rank.
  std::unordered_map<std::int32_t, std::vector<std::int32_t>> waiting_;
  MinHeap<std::int32_t> waiting_ranks_;
};

}  // namespace kbit::text
