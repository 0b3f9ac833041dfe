#include "backend/cuda/memory.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"

namespace kbit::cuda {

/// cuBLASLt's fastest algorithms need this alignment.
constexpr size_t kDeviceAlignment = 256;
constexpr size_t kPinnedChunkBytes = 1 << 20;

Memory::Memory(std::shared_ptr<Stream> stream, Pooling pooling)
    : stream_(std::move(stream)),
      pooling_(pooling),
      chunk_bytes_(round_up(
          static_cast<std::int64_t>(stream_->device().properties().total_bytes / 64), 4 << 20)),
      temporary_([this](size_t bytes) { return from_driver(bytes, MemoryKind::device); },
                 chunk_bytes_, kDeviceAlignment),
      lasting_([this](size_t bytes) { return from_driver(bytes, MemoryKind::device); },
               chunk_bytes_ / 4, kDeviceAlignment),
      on_host_([this](size_t bytes) { return pinned(bytes); }, kPinnedChunkBytes,
               kDeviceAlignment) {}

std::shared_ptr<std::byte> Memory::from_driver(size_t bytes, MemoryKind kind) const {
  std::byte* memory = stream_->device().allocate(std::max<size_t>(bytes, 1), kind);
  if (memory == nullptr) return nullptr;
  return {memory, [stream = stream_, kind](std::byte* used) {
            stream->flush_quietly();
            stream->device().release(used, kind);
          }};
}

void Memory::trim() {
  temporary_.trim();
  lasting_.trim();
  on_host_.trim();
}

template <class Take>
std::shared_ptr<std::byte> Memory::take_or_throw(size_t bytes, const Take& take) {
  if (std::shared_ptr<std::byte> memory = take()) return memory;
  trim();
  if (std::shared_ptr<std::byte> memory = take()) return memory;
  Device& device = stream_->device();
  throw error("the GPU is out of memory: {} more are needed, and {} of its {} are free{}",
              format_bytes(bytes), format_bytes(device.free_bytes()),
              format_bytes(device.properties().total_bytes),
              plan_.empty() ? "" : ". The plan was " + plan_)
      .cure("stop other programs on it, or plan for less with --max-memory");
}

std::shared_ptr<std::byte> Memory::temporary(size_t bytes) {
  return take_or_throw(bytes, [&] {
    return pooling_ == Pooling::on ? temporary_.take(bytes)
                                   : from_driver(bytes, MemoryKind::device);
  });
}

std::shared_ptr<std::byte> Memory::lasting(size_t bytes) {
  return take_or_throw(bytes, [&] {
    return is_pooled(bytes) ? lasting_.take(bytes) : from_driver(bytes, MemoryKind::device);
  });
}

std::uint64_t Memory::lasting_bytes(size_t bytes) const {
  constexpr std::int64_t kDriverPage = 2 << 20;
  return is_pooled(bytes) ? bytes : round_up(static_cast<std::int64_t>(bytes), kDriverPage);
}

std::shared_ptr<std::byte> Memory::managed(size_t bytes) {
  return take_or_throw(bytes, [&] { return from_driver(bytes, MemoryKind::managed); });
}

std::shared_ptr<std::byte> Memory::host_temporary(size_t bytes) {
  // Rows that grow from step to step would leave ever more chunks that are too small for them.
  if (bytes > std::max(largest_on_host_, kPinnedChunkBytes)) {
    largest_on_host_ = bytes;
    on_host_.trim();
  }
  return on_host_.take(bytes);
}

std::shared_ptr<std::byte> Memory::pinned(size_t bytes) const {
  if (std::shared_ptr<std::byte> memory = from_driver(bytes, MemoryKind::pinned)) return memory;
  throw error("cannot pin {} more of host memory for the GPU", format_bytes(bytes))
      .cure("stop other programs, or plan for less with --max-host-memory");
}

std::shared_ptr<void> Memory::pin(std::byte* memory, size_t bytes) const {
  CopyStream& copies = stream_->device().copy_stream();
  if (!copies.pin(memory, bytes)) return nullptr;
  // The main stream owns the device, and so keeps `copies` alive.
  return {memory, [stream = stream_, &copies](std::byte* used) { copies.unpin(used); }};
}

}  // namespace kbit::cuda
