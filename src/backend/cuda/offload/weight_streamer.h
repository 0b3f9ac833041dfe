// Streams offloaded matrices to the GPU, and dequantizes them there.
//
//   second stream   | upload 1 | upload 2 | upload 3 | upload 4 |
//   main stream                |D1| matmul 1 |D2| matmul 2 |D3| ...      D: dequantize
//
// Nothing has to predict the next matrix: the host runs ahead of the GPU, so it has queued the next
// upload long before the current matmul ends. A buffer is free again once it is dequantized.
#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "backend/cuda/copy_stream.h"
#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/kernels/offload.h"
#include "backend/cuda/offload/offloaded_matrix.h"

namespace kbit::cuda {

class WeightStreamer {
 public:
  /// Matrices on their way to the GPU.
  struct Transfer {
    int buffer;
    std::vector<Weights> weights;
    /// Where each matrix has been put. Its target is not set.
    std::vector<StreamedMatrix> matrices;
  };

  /// `panel_rows` is that of the CPU's kernels.
  WeightStreamer(CudaBackend& gpu, int panel_rows) : gpu_(gpu), panel_rows_(panel_rows) {}

  /// Starts an upload. At most two may be waiting for `receive`.
  Transfer send(std::vector<Weights> weights);
  /// Returns the same weights as temporary dense matrices, which any of the GPU's matmuls can take.
  std::vector<Weights> receive(Transfer transfer);
  std::vector<Weights> stream(std::span<const Weights> group) {
    return receive(send({group.begin(), group.end()}));
  }

  /// The GPU memory that streaming a matrix takes, if its packed form has `host_bytes`.
  static std::uint64_t workspace_bytes(const MatrixFormat& format, std::uint64_t host_bytes,
                                       const Properties& device);

 private:
  struct Buffer {
    Tensor on_device;
    /// Pinned memory that gathers the small arrays of the matrices, which are not pinned.
    std::shared_ptr<std::byte> side_arrays;
    size_t side_capacity = 0;
  };

  /// Waits until the buffer's side arrays may be overwritten, and makes it large enough.
  Buffer& prepare(int buffer, size_t block_bytes, size_t side_bytes);
  void pin(WeightPages& memory);

  CudaBackend& gpu_;
  int panel_rows_;
  std::array<Buffer, CopyStream::kBuffers> buffers_;
  int next_buffer_ = 0;
  bool has_warned_ = false;
};

}  // namespace kbit::cuda
