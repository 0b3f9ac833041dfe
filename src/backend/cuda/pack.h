// Chooses the layout of a matrix, and packs quantized weights into it.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "backend/cuda/matrix.h"
#include "base/thread_pool.h"
#include "quant/quantized_source.h"

namespace kbit::cuda {

class CudaBackend;

/// The codes whose sixteen values the kernels look up.
inline constexpr std::array kTableCodes{Codes::nf4, Codes::fp4, Codes::iq4, Codes::e2m1};

/// The result is Layout::dense for a scheme that has no kernel.
Layout layout_for(const MatrixFormat& format);

/// Streams quantized matrices to the device. The host's threads read a band of rows, and a kernel
/// rearranges it into tiles.
class BandPacker {
 public:
  BandPacker(CudaBackend& gpu, int threads) : gpu_(gpu), pool_(threads) {}

  /// `matrix` must have its layout, and memory that has been cleared.
  void pack(const quant::QuantizedSource& source, GpuMatrix& matrix);

 private:
  /// Reads `rows` into `band_`, and returns a bound on the magnitude of each row's weights.
  std::vector<float> read_band(const quant::QuantizedSource& source, Range rows);
  void send_band(std::int64_t first_row, const PackedMatrix& matrix);
  Tensor send_order(std::span<const std::int32_t> order);

  CudaBackend& gpu_;
  ThreadPool pool_;
  quant::QuantizedRows band_;
  /// The last column order. Consecutive matrices that share it can be multiplied in one launch.
  std::vector<std::int32_t> order_;
  Tensor device_order_;
};

}  // namespace kbit::cuda
