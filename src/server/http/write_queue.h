#pragma once

#include <deque>
#include <string>
#include <utility>

namespace kbit::server {

/// The bytes that wait for a connection's socket. Short texts are joined, so that they leave in one
/// write, and long ones are never copied.
class WriteQueue {
 public:
  void push(std::string text) {
    constexpr size_t kJoinedBytes = 64 << 10;
    size_ += text.size();
    if (!texts_.empty() && texts_.back().size() + text.size() <= kJoinedBytes) {
      texts_.back() += text;
    } else if (!text.empty()) {
      texts_.push_back(std::move(text));
    }
  }

  /// The oldest text, or an empty one if there is none.
  std::string pop() {
    if (texts_.empty()) return {};
    std::string text = std::move(texts_.front());
    texts_.pop_front();
    size_ -= text.size();
    return text;
  }

  size_t size() const { return size_; }
  bool empty() const { return texts_.empty(); }

 private:
  std::deque<std::string> texts_;
  size_t size_ = 0;
};

}  // namespace kbit::server
