// Packs weights into the layouts of packed_matrix.h.
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

#include "backend/cpu/cpu_backend.h"
#include "base/error.h"
#include "base/os/cpu_features.h"

namespace kbit::cpu {
namespace {

/// Zen 5 gets a fifth more bandwidth from one stream with a long prefetch distance. Zen 3 and Xeons
/// do better with several streams.
GemvPrefetch best_gemv_prefetch() {
  static const GemvPrefetch kBest =
      cpu_features().zen5 ? GemvPrefetch{false, 10 * 1024} : GemvPrefetch{true, 1024};
  return kBest;
}

bool is_four_bit(const QuantScheme& scheme) {
  return scheme.codes == Codes::nf4 || scheme.codes == Codes::fp4;
}

/// How many columns share a scale in every row: 32, 64, or fewer where blocks straddle rows
/// awkwardly.
std::int64_t scale_run(const MatrixFormat& format) {
  return is_four_bit(format.scheme) ? std::gcd(format.scheme.group_size, kBlock) : kBlock;
}

Layout layout_for(const MatrixFormat& format) {
  const bool fast = format.compute == Compute::fast;
  if (format.is_llm_int8()) return Layout::int8;
  if (is_four_bit(format.scheme)) {
    // With shorter runs, the dequantized weights are kept instead.
    if (scale_run(format) >= kBlock / 2) return fast ? Layout::codes : Layout::exact_codes;
  } else if (fast && format.may_quantize && !format.is_quantized() && format.cols % kBlock == 0) {
    return Layout::bit_planes;
  }
  if (format.dense_type() == DType::float32) return Layout::float32;
  return format.dense_type() == DType::bfloat16 ? Layout::bfloat16 : Layout::float16;
}

InputForm input_form(const MatrixFormat& format, const Kernels& kernels) {
  using Kind = InputForm::Kind;
  const Layout layout = layout_for(format);
  if (format.is_llm_int8()) return {Kind::llm_int8, DType::float16, format.outlier_threshold};
  if (has_integers(layout)) return {Kind::blocks, DType::float32, kOutlierRatio};
  const bool pairs = format.compute == Compute::bfloat16 && kernels.matmul_bf16 != nullptr;
  return {pairs ? Kind::pairs : Kind::floats, operand_type(format.compute), 0};
}

/// The bytes that one row takes in a block.
struct RowBytes {
  std::int64_t words;
  std::int64_t scale = 0;
  std::int64_t scales = 0;
  /// The 2-bit plane is stored apart, after the whole matrix.
  std::int64_t remainders = 0;

  std::int64_t total() const { return words + scale * scales; }
};

RowBytes row_bytes(const MatrixFormat& format) {
  switch (layout_for(format)) {
    case Layout::codes:
      return {kBlock / 2, 2, kBlock / scale_run(format)};
    case Layout::exact_codes:
      return {kBlock / 2, 4, kBlock / scale_run(format)};
    case Layout::int8:
      return {kBlock, 2, 1};
    case Layout::bit_planes:
      return {kBlock / 4 * 3, 2, 1, kBlock / 4};
    default:
      return {kBlock * static_cast<std::int64_t>(size_of(format.dense_type()))};
  }
}

/// Puts rows into a packed matrix. Threads may write different panels at once.
class PanelWriter {
 public:
  PanelWriter(const CpuMatrix& matrix, int panel_rows)
      : packed_(matrix.packed),
        cols_(matrix.cols()),
        rows_(panel_rows),
        bytes_(row_bytes(matrix.format())),
        block_bytes_(rows_ * bytes_.total()) {}

  void put_words(std::int64_t row, const void* source, std::int64_t bytes) const {
    const auto* from = static_cast<const std::byte*>(source);
    packed_.layout == Layout::float16 ? scatter<2>(row, from, bytes) : scatter<4>(row, from, bytes);
  }

  /// `scale_of(i)` is the scale of weight number i of the flattened matrix.
  template <class ScaleOf>
  void put_scales(std::int64_t row, const ScaleOf& scale_of) const {
    const std::int64_t run = kBlock / bytes_.scales;
    const float per_unit = 1 / packed_.scale_unit;
    std::byte* const first = panel_of(row) + rows_ * bytes_.words + row % rows_ * bytes_.scale;
    for (std::int64_t col = 0; col < cols_; col += run) {
      const float scale = scale_of(row * cols_ + col);
      std::byte* to =
          first + col / kBlock * block_bytes_ + (col % kBlock != 0 ? rows_ * bytes_.scale : 0);
      if (bytes_.scale == 2) {
        *reinterpret_cast<Float16*>(to) = to_float16(scale * per_unit);
      } else {
        *reinterpret_cast<float*>(to) = scale;
      }
    }
  }

 private:
  std::byte* panel_of(std::int64_t row) const {
    return packed_.data + row / rows_ * packed_.blocks * block_bytes_;
  }

  template <std::int64_t Word>
  void scatter(std::int64_t row, const std::byte* from, std::int64_t bytes) const {
    const std::int64_t stride = rows_ * Word;
    const std::int64_t words = bytes_.words;
    const std::int64_t block_bytes = block_bytes_;
    for (std::byte* block = panel_of(row) + row % rows_ * Word; bytes > 0; block += block_bytes) {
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
  std::int64_t cols_;
  std::int64_t rows_;
  RowBytes bytes_;
  std::int64_t block_bytes_;
};

/// Calls `body(row, thread)` for `rows` rows, giving each panel to one thread.
template <class Body>
void for_each_row(Machine& machine, std::int64_t rows, std::int64_t cols, const Body& body) {
  const std::int64_t panel = machine.kernels.panel_rows;
  machine.for_each(divide_up(rows, panel), panel * cols / 8 + 1, [&](std::int64_t s, int thread) {
    for (std::int64_t row = s * panel; row < std::min(rows, (s + 1) * panel); ++row) {
      body(row, thread);
    }
  });
}

/// Fills a floating-point matrix with the rows that `dequantize(row, weights)` makes.
template <class Dequantize>
void put_dequantized(Backend& backend, Machine& machine, const CpuMatrix& matrix,
                     const Dequantize& dequantize) {
  const PanelWriter writer(matrix, machine.kernels.panel_rows);
  const DType element = matrix.format().dense_type();
  const std::int64_t cols = matrix.cols();
  const Scratch<float> scratch(backend, machine.pool.size() * 2 * cols);
  for_each_row(machine, matrix.rows(), cols, [&](std::int64_t row, int thread) {
    float* dequantized = scratch.at(thread * 2 * cols);
    dequantize(row, std::span(dequantized, cols));
    convert(dequantized, DType::float32, dequantized + cols, element, cols);
    writer.put_words(row, dequantized + cols, cols * static_cast<std::int64_t>(size_of(element)));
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

/// Records a row's error bounds. `errors` points at that row in the output of
/// `Kernels::split_planes`.
void bound_errors(CpuMatrix& matrix, std::int64_t row, std::span<const float> scales,
                  const float* errors, std::int64_t stride) {
  // The slack of each block covers the rounding errors of the matmul's own sums.
  constexpr double kSlack = 2;
  double squares = 0;
  for (const double scale : scales) {
    squares += (*errors + kSlack) * scale * scale;
    errors += stride;
  }
  matrix.error_norms[row] = static_cast<float>(std::sqrt(squares));
  matrix.max_errors[row] = 2 * std::ranges::max(scales);
}

/// Quantizes the rows of `source` to 8 bits, in bit planes.
void put_planes(Backend& backend, Machine& machine, CpuMatrix& matrix, WeightSource& source) {
  const Kernels& kernels = machine.kernels;
  PackedMatrix& packed = matrix.packed;
  const std::int64_t panel_rows = kernels.panel_rows;
  const std::int64_t blocks = packed.blocks;
  const std::int64_t words = matrix.cols() / 4;
  packed.remainders = packed.data + round_up(matrix.rows(), panel_rows) * blocks *
                                        row_bytes(matrix.format()).total();
  matrix.error_norms.resize(matrix.rows());
  matrix.max_errors.resize(matrix.rows());
  std::vector<float> scales(matrix.rows() * blocks);
  // Each thread has room for a panel, and then for one row.
  const Scratch<std::int32_t> staged(backend, machine.pool.size() * (panel_rows + 1) * words);
  const Scratch<float> errors(backend, machine.pool.size() * panel_rows * blocks);

  source.for_each_band(panel_rows, [&](std::int64_t first, HostMatrix band) {
    machine.pool.run(divide_up(band.rows, panel_rows), [&](std::int64_t panel, int thread) {
      std::int32_t* interleaved = staged.at(thread * (panel_rows + 1) * words);
      std::int32_t* own = interleaved + panel_rows * words;
      const std::int64_t top = first + panel * panel_rows;
      const std::int64_t rows = std::min(panel_rows, matrix.rows() - top);
      if (rows < panel_rows) std::fill(interleaved, own, 0);
      for (std::int64_t row = 0; row < rows; ++row) {
        kernels.quantize_lm_head(band.row(top - first + row), band.dtype, blocks,
                                 reinterpret_cast<std::int8_t*>(own),
                                 &scales[(top + row) * blocks]);
        for (std::int64_t i = 0; i < words; ++i) interleaved[i * panel_rows + row] = own[i];
      }
      float* panel_errors = errors.at(thread * panel_rows * blocks);
      kernels.split_planes(reinterpret_cast<std::byte*>(interleaved), packed, top / panel_rows,
                           panel_errors);
      for (std::int64_t row = 0; row < rows; ++row) {
        bound_errors(matrix, top + row, std::span(scales).subspan((top + row) * blocks, blocks),
                     panel_errors + row, panel_rows);
      }
    });
  });
  packed.scale_unit = scale_unit_for(scales);
  const PanelWriter writer(matrix, kernels.panel_rows);
  for_each_row(machine, matrix.rows(), matrix.cols(), [&](std::int64_t row, int) {
    writer.put_scales(row, [&](std::int64_t i) { return scales[i / kBlock]; });
    // A scale that is too small for float16's full precision may have been rounded up.
    matrix.error_norms[row] += 0x1p-24F * packed.scale_unit * static_cast<float>(matrix.cols());
    matrix.max_errors[row] += 0x1p-24F * packed.scale_unit;
  });
}

/// Reorders each eight bytes to 0 2 4 6 1 3 5 7.
void put_evens_first(std::span<std::uint64_t> words) {
  const auto evens = [](std::uint64_t x) {
    x &= 0x00FF00FF00FF00FF;
    x = (x | x >> 8) & 0x0000FFFF0000FFFF;
    return (x | x >> 16) & 0xFFFFFFFF;
  };
  for (std::uint64_t& word : words) word = evens(word) | evens(word >> 8) << 32;
}

/// Rounds the code book to integers, with the step that gives the least squared error.
void fit_table(PackedMatrix& packed, const Kernels& kernels) {
  const auto& values = packed.book->values;
  const auto nearest_level = [](float x) { return static_cast<int>(x + (x < 0 ? -0.5F : 0.5F)); };
  float least_loss = HUGE_VALF;
  for (int top = kernels.table_max; top > kernels.table_max - 8; --top) {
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
        const float level = values[i] * levels;
        const bool is_fraction = level != 0 && std::fabs(level) < 1;
        const int raised = nearest_level(is_fraction ? std::copysign(1.0F, level) : level);
        packed.table[i] =
            static_cast<std::uint8_t>(kernels.zero_point + (is_fraction ? 0 : raised));
        packed.raised_table[i] = static_cast<std::uint8_t>(kernels.zero_point + raised);
      }
    }
  }
}

}  // namespace

std::uint64_t CpuBackend::packed_bytes(const MatrixFormat& format) const {
  return round_up(format.rows, machine_.kernels.panel_rows) * divide_up(format.cols, kBlock) *
         (row_bytes(format).total() + row_bytes(format).remainders);
}

std::shared_ptr<CpuMatrix> CpuBackend::new_matrix(const MatrixFormat& format) {
  constexpr size_t kArenaBytes = size_t{256} << 20;
  const auto bytes =
      static_cast<size_t>(round_up(static_cast<std::int64_t>(packed_bytes(format)), 64));
  if (arena_.use_count() <= 1 || bytes > arena_->size() - arena_used_) {
    arena_ = std::make_shared<Pages>(std::max(bytes, kArenaBytes), Pages::Size::huge);
    arena_used_ = 0;
  }
  auto matrix = std::make_shared<CpuMatrix>(format);
  matrix->memory = arena_;
  matrix->packed = {.layout = layout_for(format),
                    .data = arena_->data() + arena_used_,
                    .blocks = static_cast<int>(divide_up(format.cols, kBlock)),
                    .split_scales = row_bytes(format).scales == 2,
                    .scale_unit = 1,
                    .rounding = operand_type(format.compute),
                    .table_step = 1,
                    .gemv_prefetch = best_gemv_prefetch()};
  matrix->input = input_form(format, machine_.kernels);
  arena_used_ += bytes;
  return matrix;
}

std::shared_ptr<const Matrix> CpuBackend::pack(const MatrixFormat& format, WeightSource& source) {
  KBIT_CHECK(format.is_quantized() || source.dtype() == format.dtype);
  const std::shared_ptr<CpuMatrix> matrix = new_matrix(format);
  if (matrix->packed.layout == Layout::bit_planes) {
    put_planes(*this, machine_, *matrix, source);
    return matrix;
  }
  const PanelWriter writer(*matrix, machine_.kernels.panel_rows);
  const std::int64_t cols = format.cols;
  const Scratch<float> scratch(*this, machine_.pool.size() * cols);
  const DType element = format.dense_type();
  source.for_each_band(machine_.kernels.panel_rows, [&](std::int64_t first, HostMatrix band) {
    for_each_row(machine_, band.rows, cols, [&](std::int64_t row, int thread) {
      void* made = scratch.at(thread * cols);
      if (element != band.dtype) convert(band.row(row), band.dtype, made, element, cols);
      writer.put_words(first + row, element != band.dtype ? made : band.row(row),
                       cols * static_cast<std::int64_t>(size_of(element)));
    });
  });
  return matrix;
}

std::shared_ptr<const Matrix> CpuBackend::pack(const MatrixFormat& format,
                                               const quant::FourBitMatrix& source,
                                               std::int64_t first_row) {
  const std::shared_ptr<CpuMatrix> matrix = new_matrix(format);
  PackedMatrix& packed = matrix->packed;
  const PanelWriter writer(*matrix, machine_.kernels.panel_rows);
  const std::int64_t cols = format.cols;

  if (packed.layout != Layout::codes && packed.layout != Layout::exact_codes) {
    put_dequantized(*this, machine_, *matrix, [&](std::int64_t row, std::span<float> weights) {
      quant::dequantize(source, (first_row + row) * cols, weights);
    });
    return matrix;
  }

  packed.book = &quant::code_book(source.storage);
  if (packed.layout == Layout::codes) {
    packed.scale_unit = scale_unit_for(source.scales);
    fit_table(packed, machine_.kernels);
  }
  const int shift = std::countr_zero(static_cast<unsigned>(source.block_size));
  for_each_row(machine_, format.rows, cols, [&](std::int64_t row, int) {
    writer.put_words(row, &source.codes[(first_row + row) * cols / 2], cols / 2);
    writer.put_scales(
        row, [&](std::int64_t i) { return source.scales[(first_row * cols + i) >> shift]; });
  });
  return matrix;
}

std::shared_ptr<const Matrix> CpuBackend::pack(const MatrixFormat& format,
                                               const quant::Int8Matrix& source,
                                               std::int64_t first_row) {
  const std::shared_ptr<CpuMatrix> matrix = new_matrix(format);
  if (format.dequantized) {
    put_dequantized(*this, machine_, *matrix, [&](std::int64_t row, std::span<float> weights) {
      quant::dequantize_row(source, first_row + row, weights);
    });
    return matrix;
  }
  const PanelWriter writer(*matrix, machine_.kernels.panel_rows);
  matrix->row_scales.resize(round_up(format.rows, machine_.kernels.panel_rows));
  matrix->packed.row_scales = matrix->row_scales.data();

  const std::int64_t words = divide_up(format.cols, 8);
  const Scratch<std::uint64_t> scratch(*this, machine_.pool.size() * words);
  for_each_row(machine_, format.rows, format.cols, [&](std::int64_t row, int thread) {
    const std::span<std::uint64_t> codes(scratch.at(thread * words), words);
    codes.back() = 0;
    std::memcpy(codes.data(), &source.codes[(first_row + row) * format.cols], format.cols);
    put_evens_first(codes);
    writer.put_words(row, codes.data(), words * 8);
    // Layout::int8 has a scale for each block, which LLM.int8 does not use.
    writer.put_scales(row, [](std::int64_t) { return 1.0F; });
    matrix->row_scales[row] = source.scales[first_row + row] / 127;
  });
  return matrix;
}

}  // namespace kbit::cpu
