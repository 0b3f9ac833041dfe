// The CUDA runtime, with its documented rules.
#include <algorithm>
#include <cstring>
#include <mutex>
#include <new>
#include <utility>

#include <fmt/core.h>
#include <unistd.h>

#include "backend/emulator/blocks.h"
#include "backend/emulator/card.h"
#include "base/os/machine.h"

using kbit::emulator::Card;

namespace {

cudaError_t invalid(const char* rule) {
  kbit::emulator::broken_rule() = rule;
  return cudaErrorInvalidValue;
}

int visible_cards() {
  return kbit::environment("KBIT_EMULATED_ONLY_CARD") ? 1 : Card::kCount;
}

int card_of(int device) {
  return device + std::stoi(kbit::environment("KBIT_EMULATED_ONLY_CARD").value_or("0"));
}

bool is_capturing() {
  return std::ranges::any_of(Card::current()->streams,
                             [](cudaStream_t stream) { return stream->captured != nullptr; });
}

cudaError_t allocate_on_card(void** memory, size_t bytes, bool is_managed) {
  if (is_capturing()) return invalid("memory cannot be allocated during a capture");
  if (bytes == 0) return invalid("an allocation needs a size");
  *memory = Card::current()->allocate(bytes, is_managed);
  return *memory != nullptr ? cudaSuccess : cudaErrorMemoryAllocation;
}

/// What each kernel has been allowed beyond the usual 48 KB.
int& allowed_shared_bytes(const void* function) {
  static std::mutex mutex;
  static std::map<std::pair<const Card*, const void*>, int> allowed;
  const std::lock_guard lock(mutex);
  return allowed.try_emplace({Card::current(), function}, 48 << 10).first->second;
}

void inject_fault(Card& card) {
  const std::string& fault = card.settings.fault;
  if (fault == "illegal-address") card.has_faulted = true;
  if (fault == "crash") kbit::emulator::fault("an injected crash");
  if (fault != "hang") return;
  // Time skips to just before the process's alarm, if it has one.
  if (alarm(0) > 0) alarm(1);
  for (;;) pause();
}

/// The ranges of host memory that cudaHostRegister has pinned, by their start.
struct Registered {
  /// The range that overlaps these bytes, or the end.
  auto find(const void* memory, size_t bytes) const {
    const auto* start = static_cast<const std::byte*>(memory);
    return std::ranges::find_if(ranges, [&](const auto& range) {
      return range.first < start + bytes && start < range.first + range.second;
    });
  }

  std::mutex mutex;
  std::map<const std::byte*, size_t> ranges;
};

Registered& registered() {
  static Registered all;
  return all;
}

bool is_partly_registered(const void* memory, size_t bytes) {
  const std::lock_guard lock(registered().mutex);
  const auto range = registered().find(memory, bytes);
  const auto* start = static_cast<const std::byte*>(memory);
  return range != registered().ranges.end() &&
         (start < range->first || start + bytes > range->first + range->second);
}

constexpr std::align_val_t kPinnedAlignment{256};

}  // namespace

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : kbit::emulator::broken_rule();
}

cudaError_t cudaGetLastError() {
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = 13000;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  if (kbit::environment("KBIT_EMULATED_FAULT") == "old-driver") {
    return kbit::emulator::refuse(cudaErrorInsufficientDriver,
                                  "the driver is older than the CUDA runtime");
  }
  *count = visible_cards();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= visible_cards()) return invalid("there is no such device");
  Card::current() = &Card::number(card_of(device));
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  using kbit::environment;
  kbit::emulator::Settings& settings = Card::number(card_of(device)).settings;
  settings = {std::stoi(environment("KBIT_EMULATED_CAPABILITY").value_or("90")),
              std::stoull(environment("KBIT_EMULATED_MEMORY").value_or("1024")) << 20,
              environment("KBIT_EMULATED_ORDER").value_or("forward"),
              environment("KBIT_EMULATED_MISSING_BARRIER").value_or("")};
  const std::string number = std::to_string(card_of(device));
  if (environment("KBIT_EMULATED_FAULTY_CARD").value_or(number) == number)
    settings.fault = environment("KBIT_EMULATED_FAULT").value_or("");
  *properties = {"an emulated GPU", {{number[0]}}, settings.memory_bytes, 6};
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = Card::current()->free_bytes();
  *total = Card::current()->settings.memory_bytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  return allocate_on_card(memory, bytes, false);
}

cudaError_t cudaMallocManaged(void** memory, size_t bytes, unsigned flags) {
  return flags == cudaMemAttachGlobal ? allocate_on_card(memory, bytes, true)
                                      : invalid("managed memory needs a way to attach");
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned /*flags*/) {
  *memory = ::operator new(bytes, kPinnedAlignment);
  return cudaSuccess;
}

// Neither waits, since the runtime only says that they may.
cudaError_t cudaFree(void* memory) {
  for (cudaStream_t stream : Card::current()->streams) {
    if (!stream->pending.empty()) kbit::emulator::fault("memory was freed under running work");
  }
  if (!Card::current()->release(memory)) kbit::emulator::fault("cudaFree got a stray pointer");
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* memory) {
  ::operator delete(memory, kPinnedAlignment);
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* memory, size_t bytes, unsigned /*flags*/) {
  if (is_capturing()) return invalid("memory cannot be pinned during a capture");
  if (kbit::environment("KBIT_EMULATED_NO_PINNING")) return cudaErrorMemoryAllocation;
  const std::lock_guard lock(registered().mutex);
  if (registered().find(memory, bytes) != registered().ranges.end())
    kbit::emulator::fault("memory was pinned twice");
  registered().ranges[static_cast<const std::byte*>(memory)] = bytes;
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* memory) {
  const std::lock_guard lock(registered().mutex);
  if (registered().ranges.erase(static_cast<const std::byte*>(memory)) == 0)
    kbit::emulator::fault("cudaHostUnregister got a stray pointer");
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const bool is_upload = kind == cudaMemcpyHostToDevice;
  if (!stream->card->holds(is_upload ? target : source, bytes) ||
      stream->card->holds(is_upload ? source : target, 1)) {
    return invalid("a copy's pointers must match its direction, and stay within one allocation");
  }
  if (is_partly_registered(is_upload ? source : target, bytes))
    return invalid("a copy's host memory must be all pinned, or not at all");
  if (stream->captured) return invalid("ordinary memory cannot be copied in a capture");
  stream->add([=] { std::memcpy(target, source, bytes); });
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  *stream = Card::current()->streams.emplace_back(new EmulatedStream{Card::current()});
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  std::erase(stream->card->streams, stream);
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (stream->captured) return invalid("a stream cannot be waited for during its capture");
  stream->card->run(*stream, stream->end());
  return stream->card->has_faulted ? invalid("a kernel accessed an illegal address") : cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  if (stream->captured) return invalid("a capture cannot wait for an event outside it");
  if (event->stream != nullptr)
    stream->add([place = *event] { place.stream->advance_to(place.steps); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new EmulatedEvent;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (stream->captured) return invalid("an event of a capture cannot be used outside it");
  *event = {stream, stream->end()};
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (event->stream != nullptr) event->stream->card->run(*event->stream, event->steps);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  if (stream->captured) return invalid("the stream is being captured already");
  stream->captured = std::make_unique<EmulatedGraph>();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = stream->captured.release();
  return *graph != nullptr ? cudaSuccess : invalid("the stream is not being captured");
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  if (kbit::environment("KBIT_EMULATED_NO_GRAPHS")) return cudaErrorMemoryAllocation;
  *executable = new EmulatedGraph(*graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  Card& card = *stream->card;
  // The conformance suite's graphs are shorter, so only a whole model shows this fault.
  constexpr size_t kLongGraphNodes = 12;
  const bool is_stale = executable->launches++ > 0 && executable->work.size() >= kLongGraphNodes &&
                        card.settings.fault == "stale-graph";
  for (size_t i = is_stale ? 1 : 0; i < executable->work.size(); ++i)
    stream->add(executable->work[i]);
  stream->add([&card] { inject_fault(card); });
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return cudaGraphDestroy(executable);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*function*/) {
  attributes->ptxVersion = Card::current()->settings.capability;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute /*attribute*/, int value) {
  if (value > Card::current()->settings.most_shared_bytes())
    return invalid("the card has less shared memory than that");
  allowed_shared_bytes(function) = value;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function,
                                void** arguments) {
  const auto& code = *static_cast<const kbit::emulator::Code*>(function);
  const dim3 grid = config->gridDim;
  const kbit::emulator::Settings& settings = Card::current()->settings;
  if (!config->stream->is_current()) return invalid("the stream is not the current device's");
  if (grid.x == 0 || grid.y == 0 || grid.z == 0 || grid.x >> 31 != 0 || grid.y > 65535 ||
      grid.z > 65535) {
    return invalid("a grid has 1 to 2^31 - 1 blocks in x, and 1 to 65,535 in y and z");
  }
  if (std::cmp_not_equal(config->blockDim.x, code.threads) || code.threads > 1024)
    return invalid("the block is not the size that the kernel was compiled for");
  if (std::cmp_greater(config->dynamicSmemBytes, allowed_shared_bytes(function)))
    return invalid("so much shared memory must be asked for first");
  if (code.argument_bytes > 4096) return invalid("arguments take at most 4 KB");
  if (config->numAttrs > 0 && settings.capability < 90)
    return invalid("kernels overlap only from compute capability 9.0 on");

  const auto* bytes = static_cast<const std::byte*>(*arguments);
  const kbit::cuda::Place size{static_cast<int>(grid.x), static_cast<int>(grid.y),
                               static_cast<int>(grid.z)};
  config->stream->add([&code, size, shared = config->dynamicSmemBytes, &settings,
                       copy = std::vector(bytes, bytes + code.argument_bytes)] {
    kbit::emulator::run_grid(code, copy.data(), size, shared, settings);
  });
  return cudaSuccess;
}
