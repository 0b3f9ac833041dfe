#pragma once

#include <cstddef>

namespace kbit {

/// Zeroed memory from an anonymous mapping. A page costs nothing until it is touched.
class Pages {
 public:
  /// Huge pages reduce TLB misses, but become resident 2 MiB at a time.
  enum class Size { small, huge };
  static constexpr size_t kHugePage = size_t{2} << 20;

  Pages(size_t bytes, Size page_size);
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages();

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  void* mapping_;
  size_t mapped_;
  std::byte* data_;
  size_t size_;
};

}  // namespace kbit
