// Admission control for the memory of a server's requests. Code that is about to allocate in
// proportion to a request first reserves an upper bound on the allocation.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string_view>

#include "kbit/error.h"

namespace kbit {

class OutOfRequestMemory : public Error {
 public:
  OutOfRequestMemory(const Error& failure, bool may_pass)
      : Error(failure), is_temporary(may_pass) {}

  /// Whether the same request would fit once others have ended.
  bool is_temporary;
};

/// The memory budget that all requests share. It is thread-safe.
class RequestMemory : public std::enable_shared_from_this<RequestMemory> {
 public:
  /// An eighth of `bytes` is left to malloc, which is told to keep no more freed memory than that.
  explicit RequestMemory(std::uint64_t bytes);

  std::uint64_t capacity() const;
  /// Lowers the capacity for as long as the result lives. Throws if requests hold that memory.
  std::shared_ptr<void> set_aside(std::uint64_t bytes);

 private:
  friend class Reservation;

  // Callers of the next two functions must hold the mutex.
  std::uint64_t most_for_one_request() const { return capacity_ / 4 * 3; }
  /// Returns freed memory to the system if it would otherwise exceed the budget with `bytes` more.
  void make_room(std::uint64_t bytes);

  mutable std::mutex mutex_;
  std::uint64_t capacity_;
  std::uint64_t reserved_ = 0;
  /// The bytes released since the last malloc_trim.
  std::uint64_t released_ = 0;
};

/// Holds a part of the RequestMemory while it lives. One thread at a time may change it.
class Reservation {
 public:
  /// The text of the error: what the memory is for, and how to need less.
  struct Purpose {
    std::string_view what;
    std::string_view cure;
  };

  /// Makes an unlimited reservation, which grants everything.
  Reservation() = default;
  /// Makes the first reservation of a new request.
  explicit Reservation(std::shared_ptr<RequestMemory> memory);
  Reservation(Reservation&& other) noexcept;
  Reservation& operator=(Reservation&&) = delete;
  ~Reservation() { shrink_to(0); }

  /// Returns an empty reservation for the same request, with a lifetime of its own.
  Reservation sibling() const;
  bool is_limited() const { return request_ != nullptr; }
  std::uint64_t size() const { return bytes_; }
  /// Returns the bytes by which a limited reservation could grow now.
  std::uint64_t available() const;

  /// Grows to `bytes`, unless it is that large already. Returns false if there is no room.
  bool try_cover(std::uint64_t bytes);
  /// Grows like `try_cover`, but only if half of the memory stays free. Caches use it.
  bool try_cover_if_plentiful(std::uint64_t bytes);
  // `cover` and `add` grow the reservation, or throw OutOfRequestMemory.
  void cover(std::uint64_t bytes, const Purpose& purpose);
  void add(std::uint64_t bytes, const Purpose& purpose) { cover(size() + bytes, purpose); }
  /// Throws if not even an idle server could `add` so much.
  void check_possible(std::uint64_t bytes, const Purpose& purpose) const;
  void shrink_to(std::uint64_t bytes);

 private:
  struct Request {
    std::shared_ptr<RequestMemory> memory;
    /// The total of the request's reservations, guarded by the memory's mutex.
    std::uint64_t bytes = 0;
  };

  /// Grows to `bytes`, unless the memory would then be more than `eighths` / 8 full.
  bool try_cover(std::uint64_t bytes, int eighths);

  std::shared_ptr<Request> request_;
  std::atomic<std::uint64_t> bytes_ = 0;
};

}  // namespace kbit
