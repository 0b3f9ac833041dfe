// Device, over the CUDA runtime.
#include <algorithm>
#include <optional>

#include "backend/cuda/device.h"
#include "backend/cuda/kernels/table.h"
#include "backend/cuda/module/blas.h"
#include "backend/cuda/module/copy_stream.h"
#include "backend/cuda/module/status.h"

namespace kbit::cuda {
namespace {

KernelTable all_kernels() {
  KernelTable table;
  for (const auto add :
       {add_offload_kernels, add_attention_kernels, add_attention_backward_kernels,
        add_elementwise_kernels, add_float32_attention_kernels, add_lora_shrink_kernels,
        add_moe_kernels, add_sampling_loss_kernels, add_norm_rope_kernels, add_optimizer_kernels,
        add_gemv_kernels, add_weight_kernels, add_causal_conv_kernels, add_gate_kernels,
        add_scan_kernels}) {
    add(table);
  }
  return table;
}

int driver_version() {
  int version = 0;
  check(cudaDriverGetVersion(&version), "describing itself");
  return version;
}

cudaDeviceProp describe_card(int index) {
  cudaDeviceProp card{};
  check(cudaGetDeviceProperties(&card, index), "describing itself");
  return card;
}

std::vector<GpuId> visible_gpus() {
  int count = 0;
  check(cudaGetDeviceCount(&count), "starting");
  if (count == 0) check(cudaErrorNoDevice, "starting");
  const std::string software =
      std::to_string(driver_version()) + " " + std::to_string(cublasLtGetVersion());
  std::vector<GpuId> gpus;
  for (int index = 0; index < count; ++index) {
    const cudaDeviceProp card = describe_card(index);
    gpus.push_back(
        {index, card.name, std::string(card.uuid.bytes, sizeof card.uuid.bytes) + software});
  }
  return gpus;
}

Properties properties_of(int index, const Kernel& any) {
  const cudaDeviceProp card = describe_card(index);
  cudaFuncAttributes code{};
  check(cudaFuncGetAttributes(&code, any.address), "loading its kernels");
  return {.capability = code.ptxVersion,
          .processors = card.multiProcessorCount,
          .total_bytes = card.totalGlobalMem};
}

class RuntimeGraph final : public Graph {
 public:
  RuntimeGraph(cudaGraphExec_t executable, Device& device)
      : device_(device), executable_(executable) {}
  RuntimeGraph(const RuntimeGraph&) = delete;
  RuntimeGraph& operator=(const RuntimeGraph&) = delete;
  ~RuntimeGraph() override { cudaGraphExecDestroy(executable_); }

  void launch() override {
    check(cudaGraphLaunch(executable_, static_cast<cudaStream_t>(device_.native_stream())),
          "launching a graph");
  }

 private:
  Device& device_;
  cudaGraphExec_t executable_;
};

class RuntimeDevice final : public Device {
 public:
  explicit RuntimeDevice(int index) : index_(index) {
    check(cudaSetDevice(index), "starting");
    properties_ = properties_of(index, kernels_.front());
    // Older code cannot wait for the kernel before it, and older drivers' graphs cannot hold that.
    overlaps_kernels_ = properties_.capability >= 90 && driver_version() >= 12030;
    blas_.emplace();
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "starting");
  }
  RuntimeDevice(const RuntimeDevice&) = delete;
  RuntimeDevice& operator=(const RuntimeDevice&) = delete;
  ~RuntimeDevice() override {
    cudaSetDevice(index_);
    cudaStreamSynchronize(stream_);
    copy_stream_.reset();
    cudaStreamDestroy(stream_);
  }

  const Properties& properties() const override { return properties_; }

  std::uint64_t free_bytes() override {
    select();
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "describing its memory");
    return free;
  }

  std::byte* allocate(size_t bytes, MemoryKind kind) override {
    select();
    void* memory = nullptr;
    cudaError_t status = cudaSuccess;
    if (kind == MemoryKind::device) status = cudaMalloc(&memory, bytes);
    if (kind == MemoryKind::pinned) status = cudaHostAlloc(&memory, bytes, cudaHostAllocMapped);
    if (kind == MemoryKind::managed)
      status = cudaMallocManaged(&memory, bytes, cudaMemAttachGlobal);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      return nullptr;
    }
    check(status, "allocating memory");
    return static_cast<std::byte*>(memory);
  }

  void release(std::byte* memory, MemoryKind kind) noexcept override {
    cudaSetDevice(index_);
    cudaStreamSynchronize(stream_);
    if (copy_stream_) copy_stream_->finish();
    kind == MemoryKind::pinned ? cudaFreeHost(memory) : cudaFree(memory);
  }

  void write(void* target, const void* source, size_t bytes) override {
    check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyHostToDevice, stream()), "an upload");
    // The runtime does not promise that it has read pageable memory by now.
    wait();
  }

  void read(const void* source, void* target, size_t bytes) override {
    check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToHost, stream()), "its work");
  }

  void wait() override { check(cudaStreamSynchronize(stream()), "its work"); }

  const Kernel& find_kernel(std::string_view name, int variant) override {
    const auto kernel = std::ranges::find_if(
        kernels_, [&](const Kernel& k) { return k.name == name && k.variant == variant; });
    if (kernel == kernels_.end()) {
      throw Error("the CUDA module has no kernel " + std::string(name),
                  "it may belong to another release of kbit, so install kbit again");
    }
    select();
    check(cudaFuncSetAttribute(kernel->address, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               kernel->shared_bytes),
          "reserving shared memory");
    return *kernel;
  }

  void launch(const Kernel& kernel, const Grid& grid, const void* arguments) override {
    cudaLaunchAttribute overlap{};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{
        .gridDim = dim3(static_cast<unsigned>(grid.x), static_cast<unsigned>(grid.y),
                        static_cast<unsigned>(grid.z)),
        .blockDim = dim3(kernel.threads),
        .dynamicSmemBytes = static_cast<size_t>(kernel.shared_bytes),
        .stream = stream(),
        .attrs = &overlap,
        .numAttrs = overlaps_kernels_ && kernel.may_overlap ? 1U : 0U};
    void* pointer = const_cast<void*>(arguments);
    check(cudaLaunchKernelExC(&config, kernel.address, &pointer), kernel.name);
  }

  void multiply(const Gemm& gemm) override { blas_->multiply(gemm, stream()); }

  std::unique_ptr<Graph> capture(const std::function<void()>& enqueue) override {
    check(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeThreadLocal), "making a graph");
    bool is_sound = true;
    try {
      enqueue();
    } catch (const std::exception&) {
      is_sound = false;
    }
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    is_sound = cudaStreamEndCapture(stream_, &graph) == cudaSuccess && is_sound &&
               cudaGraphInstantiate(&executable, graph, 0) == cudaSuccess;
    if (graph != nullptr) cudaGraphDestroy(graph);
    if (is_sound) return std::make_unique<RuntimeGraph>(executable, *this);
    cudaGetLastError();
    return nullptr;
  }

  CopyStream& copy_stream() override {
    return copy_stream_ ? *copy_stream_ : copy_stream_.emplace(*this);
  }

  void* native_stream() override { return stream(); }

 private:
  /// The current device belongs to a thread, and callers may take turns.
  void select() const { check(cudaSetDevice(index_), "starting"); }
  cudaStream_t stream() const {
    select();
    return stream_;
  }

  int index_;
  KernelTable kernels_ = all_kernels();
  Properties properties_;
  bool overlaps_kernels_ = false;
  std::optional<Blas> blas_;
  cudaStream_t stream_ = nullptr;
  std::optional<RuntimeCopyStream> copy_stream_;
};

}  // namespace
}  // namespace kbit::cuda

void kbit_cuda_list(std::vector<kbit::cuda::GpuId>* gpus) {
  *gpus = kbit::cuda::visible_gpus();
}

kbit::cuda::Device* kbit_cuda_open(int index) {
  return new kbit::cuda::RuntimeDevice(index);
}
