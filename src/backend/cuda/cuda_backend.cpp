// The device itself, and its memory.
#include "backend/cuda/cuda_backend.h"

#include <algorithm>
#include <cmath>

#include "backend/cuda/modules.h"
#include "base/clock.h"
#include "base/error.h"

namespace kbit::cuda {

CudaBackend::CudaBackend(int index, int threads, Pooling pooling)
    : CudaBackend(open_gpu(index), index, threads, pooling) {}

CudaBackend::CudaBackend(std::unique_ptr<cuda::Device> device, int index, int threads,
                         Pooling pooling)
    : index_(index),
      threads_(threads),
      stream_(std::make_shared<Stream>(std::move(device))),
      memory_(stream_, pooling),
      books_(allocate(DType::float32, std::ssize(kTableCodes), 16)) {
  for (std::int64_t i = 0; i < books_.rows(); ++i)
    write(books_.slice(i, 1), code_values({kTableCodes[i], 4}).data());
  wait();
}

DeviceInfo CudaBackend::info() const {
  return {.device = fmt::format("cuda:{}", index_),
          .isa = fmt::format("sm_{}", properties().capability),
          .threads = threads_};
}

double CudaBackend::measure_bandwidth() {
  // The buffer is far larger than the L2 cache, if there is room.
  const auto bytes =
      std::min<std::uint64_t>(stream_->device().free_bytes() / 2, properties().total_bytes / 32);
  const Tensor values = allocate(DType::float32, 1, static_cast<std::int64_t>(bytes / 4));
  const Tensor sums = temporary(DType::float32, 1, properties().processors * 32);
  clear(values);
  constexpr int kRounds = 8;
  double best = HUGE_VAL;
  for (int pass = 0; pass < 3; ++pass) {
    wait();
    const Stopwatch clock;
    for (int i = 0; i < kRounds; ++i)
      stream_->launch(SumSquares{values.data<float>(), values.cols(), sums.data<float>()},
                      {sums.cols()});
    wait();
    best = std::min(best, clock.seconds());
  }
  return kRounds * static_cast<double>(values.bytes()) / best;
}

void CudaBackend::release_unused_memory() {
  packer_.reset();
  memory_.trim();
}

Choice<std::uint64_t> CudaBackend::memory_budget(std::uint64_t max_memory) const {
  // The driver needs room for the kernels that it loads on first use, and for CUDA graphs.
  const std::uint64_t reserve =
      memory_.slack_bytes() + std::min<std::uint64_t>(properties().total_bytes / 32, 300 << 20);
  const std::uint64_t usable = std::max(stream_->device().free_bytes(), reserve + 1) - reserve;
  if (max_memory != 0 && max_memory < usable) return {max_memory, spell_options("--max-memory")};
  return {usable,
          format_message("the memory free now on cuda:{}; --device cpu uses the host's", index_)};
}

Tensor CudaBackend::temporary(DType dtype, std::int64_t rows, std::int64_t cols) {
  return {*this, memory_.temporary(rows * cols * size_of(dtype)), dtype, rows, cols};
}

Tensor CudaBackend::allocate(DType dtype, std::int64_t rows, std::int64_t cols) {
  return {*this, memory_.lasting(rows * cols * size_of(dtype)), dtype, rows, cols};
}

Tensor CudaBackend::host_temporary(DType dtype, std::int64_t rows, std::int64_t cols) {
  return {*this, memory_.host_temporary(rows * cols * size_of(dtype)), dtype, rows, cols};
}

Tensor CudaBackend::allocate_paged(std::int64_t bytes) {
  return {*this, memory_.managed(bytes), DType::uint8, 1, bytes};
}

void CudaBackend::write(const Tensor& target, const void* source) {
  stream_->write(target.data<std::byte>(), source, target.bytes());
}

void CudaBackend::read(const Tensor& source, void* target) {
  stream_->read(source.data<std::byte>(), target, source.bytes());
}

void CudaBackend::clear(const Tensor& target) {
  const auto bytes = static_cast<std::int64_t>(target.bytes());
  stream_->launch(Clear{target.data<std::byte>(), bytes}, threads_for(divide_up(bytes, 16)));
}

Tensor CudaBackend::send(const void* source, size_t bytes) {
  Tensor copy = temporary(DType::uint8, 1, static_cast<std::int64_t>(bytes));
  write(copy, source);
  return copy;
}

Tensor CudaBackend::send(const HostMatrix& band) {
  Tensor copy = temporary(band.dtype, band.rows, band.cols);
  write(copy, band.data);
  return copy;
}

}  // namespace kbit::cuda
