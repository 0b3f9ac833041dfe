#include "backend/cuda/stream.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "backend/cuda/kernels/table.h"
#include "base/error.h"

namespace kbit::cuda {
namespace {

constexpr size_t kMaxHostCopies = 4096;
constexpr size_t kMaxHostCopyBytes = 128 << 10;
constexpr size_t kContentStart = kMaxHostCopies * sizeof(HostCopy);
constexpr size_t kMaxContentBytes = 4 << 20;

/// The last part of the mangled name of a kernel's argument type, as in N4kbit4cuda6AttendE.
std::string_view short_name(const Kernel& kernel) {
  const std::string_view name = kernel.name;
  const size_t first = name.find_last_of("0123456789") + 1;
  return name.substr(first, name.size() - 1 - first);
}

}  // namespace

Stream::Stream(std::unique_ptr<Device> device)
    : device_(std::move(device)),
      staging_(device_->allocate(kContentStart + kMaxContentBytes, MemoryKind::pinned)) {
  if (staging_ == nullptr) throw error("cannot pin memory for the GPU").cure("use --device cpu");
}

Stream::~Stream() {
  device_->release(staging_, MemoryKind::pinned);
}

const Kernel& Stream::kernel(const char* name, int variant) {
  const Kernel*& found = kernels_[{name, variant}];
  if (found == nullptr) found = &device_->find_kernel(name, variant);
  return *found;
}

void Stream::run_kernel(Device& device, const Command& command, const void* arguments) {
  device.launch(*command.kernel, command.grid, arguments);
}

void Stream::multiply(Gemm gemm) {
  if (gemm.m * gemm.n == 0) return;
  submit({[](Device& device, const Command&, const void* arguments) {
           device.multiply(*static_cast<const Gemm*>(arguments));
         }},
         gemm);
}

void Stream::all_reduce_sum(Communicator& ranks, float* values, std::int64_t count) {
  const bool was_deferring = is_deferring_;
  flush();
  ranks.all_reduce_sum(values, count);
  is_deferring_ = was_deferring;
}

void Stream::submit_bytes(const Command& command, const void* arguments) {
  ++launches_;
  if (profile_ != nullptr) {
    const Profile::Zone zone(profile_,
                             command.kernel != nullptr ? short_name(*command.kernel) : "cuBLASLt");
    command.run(*device_, command, arguments);
    return device_->wait();
  }
  if (!is_deferring_) return command.run(*device_, command, arguments);
  collected_.append(reinterpret_cast<const char*>(&command), sizeof command);
  collected_.append(static_cast<const char*>(arguments), command.argument_bytes);
}

void Stream::write(std::byte* target, const void* source, size_t bytes) {
  if (bytes == 0) return;
  if (bytes > kMaxHostCopyBytes) {
    flush();
    return device_->write(target, source, bytes);
  }
  if (copy_count_ == kMaxHostCopies || content_bytes_ + bytes > kMaxContentBytes) wait();
  auto* copies = reinterpret_cast<HostCopy*>(staging_);
  // One launch makes its copies in any order, so copies that overlap need separate launches.
  if (std::any_of(copies + copies_launched_, copies + copy_count_, [&](const HostCopy& other) {
        return other.target < target + bytes && target < other.target + other.bytes;
      })) {
    launch_host_copies();
  }
  std::byte* content = staging_ + kContentStart + content_bytes_;
  std::memcpy(content, source, bytes);
  copies[copy_count_++] = {target, content, static_cast<std::int64_t>(bytes)};
  content_bytes_ += round_up(static_cast<std::int64_t>(bytes), 16);
}

void Stream::launch_host_copies() {
  const size_t first = std::exchange(copies_launched_, copy_count_);
  launch(CopyFromHost{reinterpret_cast<const HostCopy*>(staging_) + first},
         {static_cast<std::int64_t>(copy_count_ - first)});
}

void Stream::read(const std::byte* source, void* target, size_t bytes) {
  flush();
  if (bytes > 0) device_->read(source, target, bytes);
  wait();
}

void Stream::wait() {
  flush();
  device_->wait();
  copies_launched_ = copy_count_ = content_bytes_ = 0;
}

void Stream::flush() {
  launch_host_copies();
  is_deferring_ = false;
  if (failure_) {
    collected_.clear();
    std::rethrow_exception(std::exchange(failure_, nullptr));
  }
  if (collected_.empty()) return;
  // The commands are moved out first, so that a failure does not leave them to run again.
  std::string commands = std::move(collected_);
  collected_.clear();
  run_collected(commands);
  commands.clear();
  collected_ = std::move(commands);
}

void Stream::flush_quietly() noexcept {
  try {
    flush();
  } catch (...) {
    failure_ = std::current_exception();
  }
}

void Stream::run_all(const std::string& commands) {
  for (const char* next = commands.data(); next != commands.data() + commands.size();) {
    const auto& command = *reinterpret_cast<const Command*>(next);
    command.run(*device_, command, next + sizeof command);
    next += sizeof command + command.argument_bytes;
  }
}

void Stream::run_collected(const std::string& commands) {
  const auto known = lists_.find(commands);
  if (known == lists_.end()) {
    // This holds the commands of a few hundred decode steps.
    constexpr size_t kMaxListBytes = 32 << 20;
    if (list_bytes_ > kMaxListBytes) {
      lists_.clear();
      list_bytes_ = 0;
    }
    lists_.try_emplace(commands);
    list_bytes_ += commands.size();
    return run_all(commands);
  }
  auto& [was_captured, graph] = known->second;
  if (!std::exchange(was_captured, true)) graph = device_->capture([&] { run_all(commands); });
  if (!graph) return run_all(commands);
  graph->launch();
  ++graph_launches_;
}

}  // namespace kbit::cuda
