// Logs when each kernel ran, also inside graphs and in overlapped launches, which `bench --profile`
// must serialize. The driver loads this library if CUDA_INJECTION64_PATH names it. The file in
// KBIT_TIMELINE gets a line for each kernel: start and end in nanoseconds, grid, and mangled name.
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <mutex>

#include <cupti.h>

namespace {

struct Log {
  std::mutex mutex;
  std::ofstream file;
  /// Times count from here, so that a double holds them exactly.
  std::int64_t origin = 0;
};
/// Never destroyed, since CUPTI may deliver records while the process exits.
Log& timeline = *new Log;

void CUPTIAPI give_buffer(std::uint8_t** buffer, size_t* bytes, size_t* record_limit) {
  constexpr size_t kWords = 1 << 19;
  *buffer = reinterpret_cast<std::uint8_t*>(new std::uint64_t[kWords]);
  *bytes = kWords * sizeof(std::uint64_t);
  *record_limit = 0;
}

void CUPTIAPI take_buffer(CUcontext /*context*/, std::uint32_t /*stream*/, std::uint8_t* buffer,
                          size_t /*bytes*/, size_t used_bytes) {
  const std::lock_guard lock(timeline.mutex);
  CUpti_Activity* activity = nullptr;
  while (cuptiActivityGetNextRecord(buffer, used_bytes, &activity) == CUPTI_SUCCESS) {
    if (activity->kind != CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) continue;
    // Later versions of the record only add fields.
    const auto* kernel = reinterpret_cast<const CUpti_ActivityKernel9*>(activity);
    if (kernel->end == 0 || kernel->name == nullptr) continue;
    const auto start = static_cast<std::int64_t>(kernel->start);
    if (timeline.origin == 0) timeline.origin = start;
    timeline.file << start - timeline.origin << '\t'
                  << static_cast<std::int64_t>(kernel->end) - timeline.origin << '\t'
                  << kernel->gridX << 'x' << kernel->gridY << 'x' << kernel->gridZ << '\t'
                  << kernel->name << '\n';
  }
  timeline.file.flush();
  delete[] reinterpret_cast<std::uint64_t*>(buffer);
}

bool succeeds(CUptiResult result) {
  if (result == CUPTI_SUCCESS) return true;
  const char* reason = "an unknown error";
  cuptiGetResultString(result, &reason);
  std::cerr << "CUPTI failed: " << reason << '\n';
  return false;
}

}  // namespace

extern "C" [[gnu::visibility("default")]] int InitializeInjection() {
  if (const char* path = std::getenv("KBIT_TIMELINE")) timeline.file.open(path);
  if (!timeline.file.is_open()) {
    std::cerr << "KBIT_TIMELINE must name a file that can be written\n";
    return 0;
  }
  std::atexit([] { cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED); });
  constexpr std::uint32_t kFlushMilliseconds = 100;
  return succeeds(cuptiActivityRegisterCallbacks(give_buffer, take_buffer)) &&
         succeeds(cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)) &&
         succeeds(cuptiActivityFlushPeriod(kFlushMilliseconds));
}
