// The memory that a server's requests share. Whoever is about to allocate in proportion to a
// request first reserves an upper bound on it.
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

/// Any number of threads may use it at once.
class RequestMemory : public std::enable_shared_from_this<RequestMemory> {
 public:
  /// An eighth of `bytes` is left to malloc, which is told to keep no more freed memory than that.
  explicit RequestMemory(std::uint64_t bytes);

  std::uint64_t capacity() const;
  /// Lowers the capacity for as long as the result lives. Throws if requests hold that memory.
  std::shared_ptr<void> set_aside(std::uint64_t bytes);

 private:
  friend class Reservation;

  // These need the mutex.
  std::uint64_t most_for_one_request() const { return capacity_ / 4 * 3; }
  /// Makes sure that memory which was freed is no longer resident when `bytes` more are in use.
  void make_room(std::uint64_t bytes);

  mutable std::mutex mutex_;
  std::uint64_t capacity_;
  std::uint64_t reserved_ = 0;
  /// Since malloc last gave pages back to the system.
  std::uint64_t released_ = 0;
};

/// A part of the RequestMemory, for as long as it lives. One thread at a time may change it.
class Reservation {
 public:
  /// What the memory is for, and how to need less, for the error.
  struct Purpose {
    std::string_view what;
    std::string_view cure;
  };

  /// Without a limit: it grants everything.
  Reservation() = default;
  /// The first of a new request.
  explicit Reservation(std::shared_ptr<RequestMemory> memory);
  Reservation(Reservation&& other) noexcept;
  Reservation& operator=(Reservation&&) = delete;
  ~Reservation() { shrink_to(0); }

  /// An empty one for the same request, with a lifetime of its own.
  Reservation sibling() const;
  bool is_limited() const { return request_ != nullptr; }
  std::uint64_t size() const { return bytes_; }
  /// How much a limited one could grow by now.
  std::uint64_t available() const;

  /// Grows to `bytes`, unless it is that large already. False if there is no room.
  bool try_cover(std::uint64_t bytes);
  /// The same for a cache, which must leave half of the memory free.
  bool try_cover_if_plentiful(std::uint64_t bytes);
  // These throw OutOfRequestMemory instead.
  void cover(std::uint64_t bytes, const Purpose& purpose);
  void add(std::uint64_t bytes, const Purpose& purpose) { cover(size() + bytes, purpose); }
  /// Throws if not even an idle server could `add` so much.
  void check_possible(std::uint64_t bytes, const Purpose& purpose) const;
  void shrink_to(std::uint64_t bytes);

 private:
  struct Request {
    std::shared_ptr<RequestMemory> memory;
    /// Of all its reservations. It needs the memory's mutex.
    std::uint64_t bytes = 0;
  };

  /// Unless the memory would be more than `eighths` / 8 full.
  bool try_cover(std::uint64_t bytes, int eighths);

  std::shared_ptr<Request> request_;
  std::atomic<std::uint64_t> bytes_ = 0;
};

}  // namespace kbit
