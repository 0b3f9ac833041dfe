// Enforces the limits of one rendering, and owns its objects.
#pragma once

#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "text/jinja/template.h"

namespace kbit::jinja {

class Object;

/// While a Sandbox exists, it meters everything that the template engine does on its thread. It is
/// thread-local so that allocators can find it, and so that no operation can forget it. Parsing
/// runs without one, and is bounded by the size of the source.
class Sandbox {
 public:
  explicit Sandbox(const Limits& limits);
  Sandbox(const Sandbox&) = delete;
  Sandbox& operator=(const Sandbox&) = delete;
  ~Sandbox();

  /// Counts work, and throws if there has been too much or the user interrupts.
  static void spend(size_t steps = 1);
  /// Counts the work of copying or comparing memory in bulk.
  static void spend_on_bytes(size_t bytes) { spend(1 + (bytes / 64)); }
  static void check_string_size(size_t bytes);
  static void acquire(size_t bytes);
  static void release(size_t bytes) noexcept;

  /// Objects can form cycles and long chains, so all of them live until the rendering ends.
  template <class T, class... Args>
  static T* make(Args&&... args) {
    acquire(sizeof(T) + kObjectOverhead);
    auto object = std::make_unique<T>(std::forward<Args>(args)...);
    T* const address = object.get();
    adopt(std::move(object));
    return address;
  }

  /// One level of recursion. Bounds the use of the stack.
  class Level {
   public:
    Level();
    Level(const Level&) = delete;
    Level& operator=(const Level&) = delete;
    ~Level();
  };

 private:
  /// An allowance for the closure that an object may hold.
  static constexpr size_t kObjectOverhead = 128;

  static void adopt(std::unique_ptr<Object> object);

  Limits limits_;
  size_t steps_ = 0;
  size_t bytes_ = 0;
  size_t depth_ = 0;
  std::vector<std::unique_ptr<Object>> objects_;
};

/// An allocator whose memory counts against the sandbox.
template <class T>
struct Metered {
  using value_type = T;
  // NOLINTNEXTLINE(bugprone-sizeof-expression): a hash table allocates pointers.
  static constexpr size_t kItemBytes = sizeof(T);

  Metered() = default;
  template <class Other>
  Metered(const Metered<Other>& /*other*/) {}

  T* allocate(size_t count) {
    Sandbox::acquire(count * kItemBytes);
    return std::allocator<T>().allocate(count);
  }
  void deallocate(T* address, size_t count) noexcept {
    Sandbox::release(count * kItemBytes);
    std::allocator<T>().deallocate(address, count);
  }
  bool operator==(const Metered&) const = default;
};

template <class T>
using MeteredVector = std::vector<T, Metered<T>>;

template <class T, class... Args>
std::shared_ptr<T> make_metered(Args&&... args) {
  return std::allocate_shared<T>(Metered<T>(), std::forward<Args>(args)...);
}

}  // namespace kbit::jinja
