// Quantizing weights, and putting them into the layouts of kernels.h.
#include <cmath>
#include <cstring>
#include <vector>

#include "backend/cpu/cpu_backend.h"
#include "base/error.h"

namespace kbit::cpu {
namespace {

Layout layout_for(const MatrixFormat& format) {
  const bool fast = format.compute == Compute::fast;
  if (is_four_bit(format.storage)) {
    // Where a scale changes inside a row's block of 64 columns, the decoded weights are kept.
    if (std::gcd(format.cols, format.block_size) % kBlock != 0) return Layout::float32;
    return fast ? Layout::codes : Layout::exact_codes;
  }
  if (fast && format.may_round && format.cols % kBlock == 0) return Layout::bytes;
  if (format.storage == Storage::float32) return Layout::float32;
  return format.storage == Storage::bfloat16 ? Layout::bfloat16 : Layout::float16;
}

/// The bytes that one row has in a block.
struct RowBytes {
  std::int64_t words;
  std::int64_t scale;
};

RowBytes row_bytes(Layout layout) {
  switch (layout) {
    case Layout::codes:
      return {kBlock / 2, 2};
    case Layout::exact_codes:
      return {kBlock / 2, 4};
    case Layout::bytes:
      return {kBlock, 2};
    case Layout::float32:
      return {kBlock * 4, 0};
    default:
      return {kBlock * 2, 0};
  }
}

/// Puts rows into a packed matrix. Threads may write different strips at once.
class StripWriter {
 public:
  StripWriter(const PackedMatrix& packed, int strip_rows)
      : packed_(packed),
        rows_(strip_rows),
        bytes_(row_bytes(packed.layout)),
        block_bytes_(rows_ * (bytes_.words + bytes_.scale)) {}

  void put_words(std::int64_t row, const void* source, std::int64_t bytes) const {
    const auto* from = static_cast<const std::byte*>(source);
    packed_.layout == Layout::float16 ? scatter<2>(row, from, bytes) : scatter<4>(row, from, bytes);
  }

  /// `scales` has one entry for every `blocks_per_scale` blocks of the flattened matrix.
  void put_scales(std::int64_t row, const float* scales, std::int64_t blocks_per_scale) const {
    std::byte* to = strip_of(row) + rows_ * bytes_.words + row % rows_ * bytes_.scale;
    const float per_unit = 1 / packed_.scale_unit;
    for (std::int64_t b = row * packed_.blocks; b < (row + 1) * packed_.blocks; ++b) {
      const float scale = scales[blocks_per_scale == 1 ? b : b / blocks_per_scale];
      if (bytes_.scale == 2) {
        *reinterpret_cast<Float16*>(to) = to_float16(scale * per_unit);
      } else {
        *reinterpret_cast<float*>(to) = scale;
      }
      to += block_bytes_;
    }
  }

 private:
  std::byte* strip_of(std::int64_t row) const {
    return packed_.data + row / rows_ * packed_.blocks * block_bytes_;
  }

  template <std::int64_t Word>
  void scatter(std::int64_t row, const std::byte* from, std::int64_t bytes) const {
    const std::int64_t stride = rows_ * Word;
    const std::int64_t words = bytes_.words;
    const std::int64_t block_bytes = block_bytes_;
    for (std::byte* block = strip_of(row) + row % rows_ * Word; bytes > 0; block += block_bytes) {
      const std::int64_t count = std::min(bytes, words);
      for (std::int64_t i = 0; i < count / Word; ++i) {
        std::memcpy(block + i * stride, from + i * Word, Word);
      }
      if (count % Word != 0) {
        std::memcpy(block + count / Word * stride, from + count / Word * Word, count % Word);
      }
      from += count;
      bytes -= count;
    }
  }

  const PackedMatrix& packed_;
  std::int64_t rows_;
  RowBytes bytes_;
  std::int64_t block_bytes_;
};

/// Calls `body(row, thread)` for `rows` rows, giving each strip to one thread.
template <class Body>
void for_each_row(Machine& machine, std::int64_t rows, std::int64_t cols, const Body& body) {
  const std::int64_t strip = machine.kernels.strip_rows;
  machine.for_each(divide_up(rows, strip), strip * cols / 8 + 1, [&](std::int64_t s, int thread) {
    for (std::int64_t row = s * strip; row < std::min(rows, (s + 1) * strip); ++row) {
      body(row, thread);
    }
  });
}

/// The power of two that puts the largest scale near the top of float16's range.
float scale_unit_for(std::span<const float> scales) {
  std::uint32_t largest = std::bit_cast<std::uint32_t>(1e-30F);
  for (const float scale : scales) {
    largest = std::max(largest, std::bit_cast<std::uint32_t>(scale) & 0x7F800000U);
  }
  return std::ldexp(1.0F, static_cast<int>(largest >> 23) - 127 - 14);
}

/// Rounds the code book to integers, with the step that loses least.
void fit_table(PackedMatrix& packed, const Kernels& kernels) {
  const auto& values = packed.book->values;
  const auto nearest_level = [](float x) { return static_cast<int>(x + (x < 0 ? -0.5F : 0.5F)); };
  float least_loss = HUGE_VALF;
  for (int top = kernels.table_reach; top > kernels.table_reach - 8; --top) {
    for (int sixteenths = -7; sixteenths < 8; ++sixteenths) {
      const float levels = static_cast<float>(top) + static_cast<float>(sixteenths) / 16;
      float loss = 0;
      for (const float value : values) {
        const float miss = static_cast<float>(nearest_level(value * levels)) / levels - value;
        loss += miss * miss;
      }
      if (loss >= least_loss) continue;
      least_loss = loss;
      packed.table_step = 1 / levels;
      for (int i = 0; i < 16; ++i) {
        packed.table[i] =
            static_cast<std::uint8_t>(kernels.table_zero + nearest_level(values[i] * levels));
      }
    }
  }
}

}  // namespace

std::uint64_t CpuBackend::packed_bytes(const MatrixFormat& format) const {
  const RowBytes bytes = row_bytes(layout_for(format));
  return round_up(format.rows, machine_.kernels.strip_rows) * divide_up(format.cols, kBlock) *
         (bytes.words + bytes.scale);
}

std::shared_ptr<CpuMatrix> CpuBackend::new_matrix(const MatrixFormat& format) {
  constexpr size_t kArenaBytes = size_t{256} << 20;
  const auto bytes =
      static_cast<size_t>(round_up(static_cast<std::int64_t>(packed_bytes(format)), 64));
  if (!arena_ || bytes > arena_->size() - arena_used_) {
    arena_ = std::make_shared<Pages>(std::max(bytes, kArenaBytes), Pages::Size::huge);
    arena_used_ = 0;
  }
  auto matrix = std::make_shared<CpuMatrix>(format);
  matrix->memory = arena_;
  matrix->packed = {.layout = layout_for(format),
                    .data = arena_->data() + arena_used_,
                    .blocks = static_cast<int>(divide_up(format.cols, kBlock)),
                    .scale_unit = 1,
                    .table_step = 1};
  arena_used_ += bytes;
  return matrix;
}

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
      machine_.kernels.encode_codes(band.data + first * size_of(band.dtype), band.dtype,
                                    std::min(kTaskWeights, whole - first) / block_size, block_size,
                                    book, codes + first / 2, scales + first / block_size);
    });
    std::vector<float> rest(count - whole);
    convert(band.data + whole * size_of(band.dtype), band.dtype, rest.data(), DType::float32,
            rest.size());
    quant::encode_blocks(rest, book, block_size, codes + whole / 2, scales + whole / block_size);
  });
}

std::shared_ptr<const Matrix> CpuBackend::pack(const MatrixFormat& format, WeightSource& source) {
  KBIT_CHECK(source.dtype() == dtype_of(format.storage));
  const std::shared_ptr<CpuMatrix> matrix = new_matrix(format);
  PackedMatrix& packed = matrix->packed;
  const Kernels& kernels = machine_.kernels;
  const StripWriter writer(packed, kernels.strip_rows);
  const std::int64_t cols = format.cols;

  if (packed.layout != Layout::bytes) {
    source.for_each_band(kernels.strip_rows, [&](std::int64_t first, HostMatrix band) {
      for_each_row(machine_, band.rows, cols, [&](std::int64_t row, int) {
        writer.put_words(first + row, band.row(row), band.row(1) - band.row(0));
      });
    });
    return matrix;
  }

  std::vector<float> scales(format.rows * packed.blocks);
  const Scratch<std::int8_t> rounded(*this, machine_.pool.size() * cols);
  source.for_each_band(kernels.strip_rows, [&](std::int64_t first, HostMatrix band) {
    for_each_row(machine_, band.rows, cols, [&](std::int64_t row, int thread) {
      kernels.encode_bytes(band.row(row), band.dtype, packed.blocks, rounded.at(thread * cols),
                           &scales[(first + row) * packed.blocks]);
      writer.put_words(first + row, rounded.at(thread * cols), cols);
    });
  });
  packed.scale_unit = scale_unit_for(scales);
  for_each_row(machine_, format.rows, cols,
               [&](std::int64_t row, int) { writer.put_scales(row, scales.data(), 1); });
  return matrix;
}

std::shared_ptr<const Matrix> CpuBackend::pack(const MatrixFormat& format,
                                               const quant::FourBitMatrix& source) {
  const std::shared_ptr<CpuMatrix> matrix = new_matrix(format);
  PackedMatrix& packed = matrix->packed;
  const StripWriter writer(packed, machine_.kernels.strip_rows);
  const std::int64_t cols = format.cols;

  if (packed.layout == Layout::float32) {
    const Scratch<float> decoded(*this, machine_.pool.size() * cols);
    for_each_row(machine_, format.rows, cols, [&](std::int64_t row, int thread) {
      quant::decode(source, row * cols, {decoded.at(thread * cols), static_cast<size_t>(cols)});
      writer.put_words(row, decoded.at(thread * cols), cols * 4);
    });
    return matrix;
  }

  packed.book = &quant::code_book(source.storage);
  if (packed.layout == Layout::codes) {
    packed.scale_unit = scale_unit_for(source.scales);
    fit_table(packed, machine_.kernels);
  }
  for_each_row(machine_, format.rows, cols, [&](std::int64_t row, int) {
    writer.put_words(row, &source.codes[row * cols / 2], cols / 2);
    writer.put_scales(row, source.scales.data(), source.block_size / kBlock);
  });
  return matrix;
}

}  // namespace kbit::cpu
