// Packs unquantized weights and LLM.int8 matrices into the layouts of packed_matrix.h.
#include <cmath>
#include <cstring>
#include <vector>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/panel_writer.h"
#include "base/error.h"
#include "base/os/cpu_features.h"

namespace kbit::cpu {
namespace {

/// Zen 5 gets a fifth more bandwidth from one stream with a long prefetch distance, and Zen 3 and
/// Xeons do better with several streams. Tiles of two panels save loads but cost stores, which are
/// the scarcer of the two on Zen 5.
MatmulTuning best_tuning() {
  static const MatmulTuning kBest =
      cpu_features().zen5 ? MatmulTuning{false, 10 * 1024, false} : MatmulTuning{true, 1024, true};
  return kBest;
}

InputForm input_form(const MatrixFormat& format, const Kernels& kernels) {
  using Kind = InputForm::Kind;
  const Layout layout = BlockLayout(format).layout;
  if (format.is_llm_int8()) return {Kind::llm_int8, DType::float16, format.outlier_threshold};
  if (layout == Layout::groups) return {Kind::summed_blocks, DType::float32, kOutlierRatio};
  if (has_integers(layout)) return {Kind::blocks, DType::float32, kOutlierRatio};
  const bool may_round = format.compute == Compute::fast && layout == Layout::bfloat16 &&
                         !format.is_sensitive && !format.may_quantize;
  if (kernels.matmul_bf16 != nullptr && (may_round || format.compute == Compute::bfloat16))
    return {Kind::pairs, DType::bfloat16, 0};
  return {Kind::floats, operand_type(format.compute), 0};
}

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
        kernels.quantize_blocks_to_int8(band.row(top - first + row), band.dtype, blocks,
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
  const Scratch<Float16> halves(backend, machine.pool.size() * (blocks + kHeadUnit));
  for_each_row(machine, matrix.rows(), matrix.cols(), [&](std::int64_t row, int thread) {
    const std::span own(halves.at(thread * (blocks + kHeadUnit)), blocks);
    kernels.to_float16(&scales[row * blocks], blocks, 1 / packed.scale_unit, own.data());
    writer.put_scales(row, own);
    // A scale that is too small for float16's full precision may have been rounded up.
    matrix.error_norms[row] += 0x1p-24F * packed.scale_unit * static_cast<float>(matrix.cols());
    matrix.max_errors[row] += 0x1p-24F * packed.scale_unit;
  });
}

}  // namespace

std::uint64_t CpuBackend::packed_bytes(const MatrixFormat& format) const {
  const BlockLayout block(format);
  const std::int64_t blocks = divide_up(format.cols, kBlock);
  return round_up(format.rows, machine_.kernels.panel_rows) *
         (blocks * block.row_bytes() +
          blocks * block.side_bytes_per_super_block * kBlock / kSuperBlock);
}

// A fault on a huge page can take milliseconds, above all in a virtual machine. Threads that pack
// one matrix would mostly wait for the same page, so each first takes other pages.
void CpuBackend::fault_in_arena() {
  if (arena_used_ <= arena_resident_) return;
  const auto pages = [](size_t bytes) {
    return divide_up(static_cast<std::int64_t>(bytes), Pages::kHugePage);
  };
  const std::int64_t first = pages(arena_resident_);
  // A small model is not worth the pages that this could take beyond its end.
  const std::int64_t at_once = std::min<std::int64_t>({machine_.pool.size(), 8, first / 8 + 1});
  const std::int64_t count =
      std::min(round_up(pages(arena_used_) - first, at_once), pages(arena_->size()) - first);
  machine_.pool.run(count, [&](std::int64_t page, int) {
    arena_->data()[(first + page) * Pages::kHugePage] = std::byte{0};
  });
  arena_resident_ = (first + count) * Pages::kHugePage;
}

std::shared_ptr<CpuMatrix> CpuBackend::new_matrix(const MatrixFormat& format) {
  constexpr size_t kArenaBytes = size_t{256} << 20;
  const auto bytes =
      static_cast<size_t>(round_up(static_cast<std::int64_t>(packed_bytes(format)), 64));
  if (arena_.use_count() <= 1 || bytes > arena_->size() - arena_used_) {
    arena_ = std::make_shared<Pages>(std::max(bytes, kArenaBytes), Pages::Size::huge);
    arena_used_ = arena_resident_ = 0;
  }
  auto matrix = std::make_shared<CpuMatrix>(format);
  matrix->memory = arena_;
  const BlockLayout block(format);
  std::byte* data = arena_->data() + arena_used_;
  const std::int64_t blocks = divide_up(format.cols, kBlock);
  matrix->packed = {.layout = block.layout,
                    .data = data,
                    .side_data = data + round_up(format.rows, machine_.kernels.panel_rows) *
                                            blocks * block.row_bytes(),
                    .blocks = static_cast<int>(blocks),
                    .split_scales = block.parts == 2,
                    .scale_unit = 1,
                    .rounding = operand_type(format.compute),
                    .table_step = 1,
                    .tuning = best_tuning()};
  matrix->input = input_form(format, machine_.kernels);
  arena_used_ += bytes;
  fault_in_arena();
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
  // Layout::int8 has a scale for each block, which LLM.int8 does not use.
  const std::vector ones(matrix->packed.blocks, to_float16(1));
  const Scratch<std::uint64_t> scratch(*this, machine_.pool.size() * words);
  for_each_row(machine_, format.rows, format.cols, [&](std::int64_t row, int thread) {
    const std::span<std::uint64_t> codes(scratch.at(thread * words), words);
    codes.back() = 0;
    std::memcpy(codes.data(), &source.codes[(first_row + row) * format.cols], format.cols);
    put_evens_first(codes);
    writer.put_words(row, codes.data(), words * 8);
    writer.put_scales(row, ones);
    matrix->row_scales[row] = source.scales[first_row + row] / 127;
  });
  return matrix;
}

}  // namespace kbit::cpu
