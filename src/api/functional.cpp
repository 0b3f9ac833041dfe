#include "kbit/functional.h"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/isa.h"
#include "base/error.h"
#include "base/interrupt.h"
#include "base/os/machine.h"
#include "quant/dynamic_map.h"

namespace kbit::functional {
namespace {

/// The number of values in one parallel task: a multiple of every block size.
constexpr std::int64_t kPieceValues = 1 << 15;

template <class Byte>
struct Elements {
  explicit Elements(const Array<Byte>& array)
      : data(array.bytes.data()), dtype(dtype_named(array.dtype).value_or(DType::boolean)) {
    if (!is_weight_type(dtype))
      throw error("the array holds {}", array.dtype).cure("give float32, bfloat16 or float16");
    count = static_cast<std::int64_t>(array.bytes.size() / size_of(dtype));
  }

  Byte* at(std::int64_t index) const { return data + index * size_of(dtype); }
  std::span<float> read(std::int64_t first, std::span<float> to) const {
    convert(at(first), dtype, to.data(), DType::float32, to.size());
    return to;
  }

  Byte* data;
  DType dtype;
  std::int64_t count = 0;
};

void require_size(std::string_view what, size_t actual, std::int64_t expected) {
  if (std::cmp_equal(actual, expected)) return;
  throw error("there are {} {}, where the other sizes call for {}", actual, what, expected)
      .cure("give arrays that belong together");
}

template <class Code, class Scale>
void check_blocks(const Blocks<Code, Scale>& blocks, std::int64_t values, int codes_in_byte) {
  if (!quant::is_block_size(blocks.block_size)) {
    throw error("the block size is {}", blocks.block_size)
        .cure("choose a power of two from 32 to 4096");
  }
  require_size("bytes of codes", blocks.codes.size(), divide_up(values, codes_in_byte));
  require_size("scales", blocks.scales.size(), divide_up(values, blocks.block_size));
}

Storage four_bit_type(std::string_view name) {
  if (name == "nf4" || name == "fp4") return name == "nf4" ? Storage::nf4 : Storage::fp4;
  throw error("the 4-bit type is '{}'", name).cure("choose nf4 or fp4");
}

const cpu::Kernels& best_kernels() {
  static const cpu::Kernels kKernels = cpu::kernels_for(cpu::choose_isa().value);
  return kKernels;
}

/// Calls `body(first, scratch)` in parallel for pieces of `count` values, with a scratch buffer of
/// the piece's size. The threads end with the call, so a process may fork between calls.
template <class Body>
void in_pieces(std::int64_t count, std::int64_t piece, const Body& body) {
  constexpr std::int64_t kRound = 1024;
  static const int kThreads = default_threads().value;
  const std::int64_t pieces = divide_up(count, piece);
  ThreadPool pool(static_cast<int>(std::clamp<std::int64_t>(pieces / 4, 1, kThreads)));
  std::vector<float> scratch(pool.size() * std::min(piece, count));
  for (std::int64_t done = 0; done < pieces; done += kRound) {
    check_interrupt();
    pool.run(std::min(kRound, pieces - done), [&](std::int64_t task, int thread) {
      const std::int64_t first = (done + task) * piece;
      body(first, std::span(&scratch[thread * piece], std::min(piece, count - first)));
    });
  }
}

}  // namespace

std::span<const float> code_book(std::string_view name) {
  if (name == "dynamic") return quant::DynamicMap::signed_map().values();
  return quant::code_book(four_bit_type(name)).values;
}

void quantize_4bit(const Input& x, std::string_view type, const NewBlocks& result) {
  const Elements input(x);
  const quant::CodeBook& book = quant::code_book(four_bit_type(type));
  check_blocks(result, input.count, 2);
  const cpu::Kernels& kernels = best_kernels();
  const int size = result.block_size;
  in_pieces(input.count, kPieceValues, [&](std::int64_t first, std::span<float> scratch) {
    const std::int64_t blocks = std::ssize(scratch) / size;
    kernels.quantize_4bit(input.at(first), input.dtype, blocks, size, book,
                          &result.codes[first / 2], &result.scales[first / size]);
    const std::int64_t rest = first + blocks * size;
    quant::quantize_blocks(input.read(rest, scratch.subspan(blocks * size)), book, size,
                           result.codes.data() + rest / 2, result.scales.data() + rest / size);
  });
}

void dequantize_4bit(const ConstBlocks& blocks, std::string_view type, const Output& x) {
  const Elements output(x);
  check_blocks(blocks, output.count, 2);
  const quant::FourBitView view{four_bit_type(type), blocks.block_size, blocks.codes.data(),
                                blocks.scales.data()};
  in_pieces(output.count, kPieceValues, [&](std::int64_t first, std::span<float> values) {
    quant::dequantize(view, first, values);
    convert(values.data(), DType::float32, output.at(first), output.dtype, values.size());
  });
}

void matmul_4bit(const Input& x, const ConstBlocks& blocks, std::string_view type,
                 std::int64_t rows, std::int64_t cols, std::span<float> y) {
  // So many rows are dequantized at a time, and stay in the CPU's cache for all tokens.
  constexpr std::int64_t kRows = 16;
  constexpr std::int64_t kTokens = 64;
  const Elements input(x);
  if (rows < 1 || cols < 1) throw error("the matrix is {} by {}", rows, cols);
  const std::int64_t tokens = input.count / cols;
  require_size("inputs", input.count, tokens * cols);
  require_size("outputs", y.size(), tokens * rows);
  check_blocks(blocks, rows * cols, 2);
  const quant::FourBitView view{four_bit_type(type), blocks.block_size, blocks.codes.data(),
                                blocks.scales.data()};
  std::vector<float> widened(input.dtype == DType::float32 ? 0 : input.count);
  const float* values =
      widened.empty() ? reinterpret_cast<const float*>(input.data) : input.read(0, widened).data();
  const cpu::Kernels& kernels = best_kernels();
  in_pieces(rows * cols, kRows * cols, [&](std::int64_t first, std::span<float> weights) {
    quant::dequantize(view, first, weights);
    const auto width = static_cast<int>(std::ssize(weights) / cols);
    std::array<float, kTokens * kRows> tile{};
    for (std::int64_t token = 0; token < tokens; token += kTokens) {
      const auto count = static_cast<int>(std::min(kTokens, tokens - token));
      kernels.lora_shrink(
          {values + token * cols, count, cols, weights.data(), width, 1, tile.data()});
      for (std::int64_t t = 0; t < count; ++t)
        std::copy_n(&tile[t * width], width, &y[(token + t) * rows + first / cols]);
    }
  });
}

void quantize_blockwise(const Input& x, std::span<const float> book, const NewBlocks& result) {
  const Elements input(x);
  check_blocks(result, input.count, 1);
  std::array<float, 256> values{};
  require_size("values in the code book", book.size(), values.size());
  if (!std::ranges::is_sorted(book)) throw error("the code book does not ascend").cure("sort it");
  std::ranges::copy(book, values.begin());
  const auto map = std::make_unique<quant::DynamicMap>(values);
  const size_t size = result.block_size;
  in_pieces(input.count, kPieceValues, [&](std::int64_t first, std::span<float> piece) {
    input.read(first, piece);
    for (size_t start = 0; start < piece.size(); start += size) {
      const auto block = piece.subspan(start, std::min(size, piece.size() - start));
      float largest = 0;
      for (const float value : block)
        largest = std::isnan(value) ? value : std::max(largest, std::fabs(value));
      result.scales[(first + start) / size] = largest;
      std::uint8_t* code = &result.codes[first + start];
      for (const float value : block)
        *code++ = largest > 0 ? map->encode(value * (1 / largest)) : 0;
    }
  });
}

void dequantize_blockwise(const ConstBlocks& blocks, std::span<const float> book, const Output& x) {
  const Elements output(x);
  check_blocks(blocks, output.count, 1);
  require_size("values in the code book", book.size(), 256);
  const int shift = std::countr_zero(static_cast<unsigned>(blocks.block_size));
  in_pieces(output.count, kPieceValues, [&](std::int64_t first, std::span<float> values) {
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = book[blocks.codes[first + i]] * blocks.scales[(first + i) >> shift];
    convert(values.data(), DType::float32, output.at(first), output.dtype, values.size());
  });
}

void quantize_int8(const Input& x, float threshold, std::span<std::int8_t> codes,
                   std::span<float> scales, std::span<std::uint8_t> outlier_columns) {
  const Elements input(x);
  if (!(threshold >= 0))
    throw error("the threshold is {}", threshold).cure("set it to 0 (off) or more");
  const std::int64_t cols = std::ssize(outlier_columns);
  require_size("values", input.count, std::ssize(scales) * cols);
  require_size("codes", codes.size(), input.count);
  std::ranges::fill(outlier_columns, 0);
  in_pieces(input.count, std::max<std::int64_t>(1, cols),
            [&](std::int64_t first, std::span<float> row) {
              scales[first / cols] =
                  quant::quantize_row(input.read(first, row), threshold, &codes[first]);
              for (std::int64_t col = 0; col < cols && threshold > 0; ++col) {
                if (quant::is_outlier(row[col], threshold))
                  std::atomic_ref(outlier_columns[col]).store(1);
              }
            });
}

}  // namespace kbit::functional
