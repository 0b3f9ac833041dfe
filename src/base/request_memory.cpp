#include "base/request_memory.h"

#include <algorithm>
#include <utility>

#include <malloc.h>

#include "base/error.h"
#include "base/strings.h"

namespace kbit {
namespace {

/// Requests up to this size may use the last eighth, so that large ones cannot shut them out.
constexpr std::uint64_t kSmallRequestBytes = 2 << 20;

}  // namespace

RequestMemory::RequestMemory(std::uint64_t bytes) : capacity_(bytes - bytes / 8) {
  // Each thread's arena keeps up to the trim threshold at its top, where malloc_trim does not
  // reach. Left alone, glibc raises both thresholds to 32 MiB and more.
  const auto threshold =
      static_cast<int>(std::clamp<std::uint64_t>(bytes / 64, 128 << 10, 32 << 20));
  mallopt(M_MMAP_THRESHOLD, threshold);
  mallopt(M_TRIM_THRESHOLD, threshold);
}

std::uint64_t RequestMemory::capacity() const {
  const std::lock_guard lock(mutex_);
  return capacity_;
}

std::shared_ptr<void> RequestMemory::set_aside(std::uint64_t bytes) {
  {
    const std::lock_guard lock(mutex_);
    if (reserved_ + bytes > capacity_) {
      throw OutOfRequestMemory(
          error("{} are needed, but requests hold that memory", format_bytes(bytes))
              .cure("try again soon"),
          true);
    }
    make_room(bytes);
    capacity_ -= bytes;
  }
  return {nullptr, [self = shared_from_this(), bytes](void*) {
            const std::lock_guard lock(self->mutex_);
            self->capacity_ += bytes;
            self->released_ += bytes;
          }};
}

void RequestMemory::make_room(std::uint64_t bytes) {
  // Memory that one thread has freed stays in its malloc arena, where other threads cannot use it.
  if (reserved_ + bytes + released_ <= capacity_ + capacity_ / 32) return;
  malloc_trim(0);
  released_ = 0;
}

Reservation::Reservation(std::shared_ptr<RequestMemory> memory)
    : request_(std::make_shared<Request>(Request{std::move(memory)})) {}

Reservation::Reservation(Reservation&& other) noexcept
    : request_(std::move(other.request_)), bytes_(other.bytes_.exchange(0)) {}

Reservation Reservation::sibling() const {
  Reservation other;
  other.request_ = request_;
  return other;
}

std::uint64_t Reservation::available() const {
  const RequestMemory& memory = *request_->memory;
  const std::lock_guard lock(memory.mutex_);
  const auto rest = [](std::uint64_t most, std::uint64_t used) {
    return most - std::min(most, used);
  };
  return std::min(rest(memory.most_for_one_request(), request_->bytes),
                  rest(memory.capacity_ / 8 * 7, memory.reserved_));
}

bool Reservation::try_cover(std::uint64_t bytes, int eighths) {
  if (bytes <= bytes_) return true;
  if (request_) {
    RequestMemory& memory = *request_->memory;
    const std::lock_guard lock(memory.mutex_);
    const std::uint64_t more = bytes - bytes_;
    const std::uint64_t own = request_->bytes + more;
    if (own > kSmallRequestBytes) eighths = std::min(eighths, 7);
    if (own > memory.most_for_one_request() ||
        memory.reserved_ + more > memory.capacity_ / 8 * eighths) {
      return false;
    }
    memory.make_room(more);
    memory.reserved_ += more;
    request_->bytes = own;
  }
  bytes_ = bytes;
  return true;
}

bool Reservation::try_cover(std::uint64_t bytes) {
  return try_cover(bytes, 8);
}

bool Reservation::try_cover_if_plentiful(std::uint64_t bytes) {
  return try_cover(bytes, 4);
}

void Reservation::cover(std::uint64_t bytes, const Purpose& purpose) {
  if (try_cover(bytes)) return;
  check_possible(bytes - bytes_, purpose);
  throw OutOfRequestMemory(
      error("other requests hold the memory for {}", purpose.what).cure("try again soon"), true);
}

void Reservation::check_possible(std::uint64_t bytes, const Purpose& purpose) const {
  if (!request_) return;
  const RequestMemory& memory = *request_->memory;
  const std::lock_guard lock(memory.mutex_);
  if (request_->bytes + bytes <= memory.most_for_one_request()) return;
  throw OutOfRequestMemory(
      error("with {}, the request may need {} of memory, but the server has {} for one request",
            purpose.what, format_bytes(request_->bytes + bytes),
            format_bytes(memory.most_for_one_request()))
          .cure("{}, or start the server with a larger --max-memory or a smaller --max-model-len",
                purpose.cure),
      false);
}

void Reservation::shrink_to(std::uint64_t bytes) {
  if (bytes >= bytes_) return;
  const std::uint64_t less = bytes_.exchange(bytes) - bytes;
  if (!request_) return;
  RequestMemory& memory = *request_->memory;
  const std::lock_guard lock(memory.mutex_);
  request_->bytes -= less;
  memory.reserved_ -= less;
  memory.released_ += less;
}

}  // namespace kbit
