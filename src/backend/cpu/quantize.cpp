// Quantizing into bitsandbytes' layouts, divided among threads.
#include <vector>

#include "backend/cpu/cpu_backend.h"

namespace kbit::cpu {

void CpuBackend::quantize(WeightSource& source, quant::FourBitMatrix& matrix) {
  matrix.reshape(source.rows(), source.cols());
  const quant::CodeBook& book = quant::code_book(matrix.storage);
  const int block_size = matrix.block_size;
  source.for_each_band(source.rows_per_whole_blocks(block_size), [&](auto row, HostMatrix band) {
    std::uint8_t* codes = matrix.codes.data() + row * band.cols / 2;
    float* scales = matrix.scales.data() + row * band.cols / block_size;
    const std::int64_t count = band.rows * band.cols;
    const std::int64_t whole = count / block_size * block_size;
    constexpr std::int64_t kTaskWeights = 1 << 15;
    machine_.pool.run(divide_up(whole, kTaskWeights), [&](std::int64_t task, int) {
      const std::int64_t first = task * kTaskWeights;
      machine_.kernels.quantize_4bit(band.data + first * size_of(band.dtype), band.dtype,
                                     std::min(kTaskWeights, whole - first) / block_size, block_size,
                                     book, codes + first / 2, scales + first / block_size);
    });
    std::vector<float> rest(count - whole);
    convert(band.data + whole * size_of(band.dtype), band.dtype, rest.data(), DType::float32,
            rest.size());
    quant::quantize_blocks(rest, book, block_size, codes + whole / 2, scales + whole / block_size);
  });
}

void CpuBackend::quantize(WeightSource& source, quant::Int8Matrix& matrix) {
  matrix.reshape(source.rows(), source.cols());
  const std::int64_t room = round_up(matrix.cols, kBlock);
  const Scratch<float> scratch(*this, machine_.pool.size() * room);
  source.for_each_band(1, [&](std::int64_t first, HostMatrix band) {
    machine_.for_each(band.rows, band.cols, [&](std::int64_t row, int thread) {
      matrix.scales[first + row] = machine_.kernels.quantize_int8_row(
          band.row(row), band.dtype, band.cols, scratch.at(thread * room),
          &matrix.codes[(first + row) * band.cols]);
    });
  });
}

}  // namespace kbit::cpu
