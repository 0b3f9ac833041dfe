// Packs a quantized matrix of any scheme into the layout that BlockLayout chooses for it.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/panel_writer.h"
#include "base/error.h"

namespace kbit::cpu {
namespace {

/// Rounds NF4's or FP4's values to integers, with the step that gives the least squared error.
void fit_table(PackedMatrix& packed, const Kernels& kernels) {
  const std::span values(packed.values, 16);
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

/// Fills the tables for values that are whole multiples of `step`.
void set_exact_table(PackedMatrix& packed, float step, int zero_point) {
  for (int i = 0; i < 16; ++i) {
    packed.table[i] = packed.raised_table[i] =
        static_cast<std::uint8_t>(static_cast<int>(packed.values[i] / step) + zero_point);
  }
}

void describe_groups(PackedMatrix& packed, const QuantScheme& scheme, const BlockLayout& block,
                     int panel_rows) {
  GroupLayout& groups = packed.groups;
  groups.low_bits = scheme.bits < 4 ? 2 : 4;
  groups.high_bits = scheme.bits - groups.low_bits;
  groups.parts = block.parts;
  groups.has_offsets = scheme.has_offset;
  groups.has_table = scheme.codes != Codes::integer;
  groups.is_signed = spans_a_byte(scheme);
  groups.block_bytes = panel_rows * block.row_bytes();
  groups.block_reciprocal = (std::uint64_t{1} << 40) / groups.block_bytes + 1;
  groups.byte_step = scheme.codes == Codes::e2m1 ? 0.5F : 1;
  if (groups.has_table) {
    groups.byte_base = groups.is_signed ? 0 : *std::min_element(packed.values, packed.values + 16);
    set_exact_table(packed, groups.byte_step,
                    static_cast<int>(-groups.byte_base / groups.byte_step));
  } else {
    groups.byte_base = packed.values[groups.is_signed ? 128 : 0];
    std::iota(packed.table, packed.table + 16, 0);
  }
}

/// Makes a block's plane of Width bits, from bit Shift of each code on. See GroupLayout.
template <int Width, int Shift>
void make_plane(const std::uint8_t* __restrict codes, std::uint8_t* __restrict plane) {
  constexpr int kMask = (1 << Width) - 1;
  constexpr int kBytes = kBlock / 8 * Width;
  std::uint16_t both[kBlock / 2];
  std::memcpy(both, codes, sizeof(both));
  for (int i = 0; i < kBytes; ++i) {
    std::uint16_t byte = 0;
    for (int pair = 0; pair < 4 / Width; ++pair) {
      const std::uint16_t own = both[pair * kBytes + i];
      byte |= ((own >> Shift & kMask) << Width | (own >> (8 + Shift) & kMask)) << 2 * Width * pair;
    }
    plane[i] = static_cast<std::uint8_t>(byte);
  }
}

template <int Low, int High>
void make_planes(const std::uint8_t* codes, std::int64_t blocks, std::uint8_t* words) {
  for (; blocks > 0; --blocks, codes += kBlock, words += kBlock / 8 * (Low + High)) {
    make_plane<Low, 0>(codes, words);
    if constexpr (High != 0) make_plane<High, Low>(codes, words + kBlock / 8 * Low);
  }
}

/// One thread's room for packing a panel. The rows' words and scales are transposed, so that each
/// becomes a *line* with an entry for each row, and the lines are then copied into their blocks.
class PanelPacker {
 public:
  PanelPacker(CpuMatrix& matrix, const Kernels& kernels)
      : matrix_(matrix),
        kernels_(kernels),
        scheme_(matrix.format().scheme),
        block_(matrix.format()),
        blocks_(matrix.packed.blocks),
        panel_rows_(kernels.panel_rows),
        row_words_(blocks_ * block_.word_bytes / 8),
        group_size_(block_.is_requantized ? kBlock : scheme_.group_size),
        groups_(divide_up(matrix.cols(), group_size_)),
        kinds_(block_.offsets != 0 ? 2 : 1) {}

  void pack(const quant::QuantizedSource& source, Range rows) {
    source.read(rows, rows_);
    first_row_ = rows.first;
    words_.resize(rows.count * row_words_);
    requantized_scales_.resize(block_.is_requantized ? rows.count * blocks_ : 0);
    for (std::int64_t row = 0; row < rows.count; ++row)
      block_.is_requantized ? requantize(row) : make_words(row);
    transpose(reinterpret_cast<const float*>(words_.data()), 2 * row_words_);
    const std::int64_t bytes = panel_rows_ * block_.word_bytes;
    for (std::int64_t b = 0; b < blocks_; ++b)
      std::memcpy(block_at(b), line(b * block_.word_bytes / 4), bytes);

    if (block_.is_requantized) {
      transpose(requantized_scales_.data(), blocks_);
    } else {
      transpose(rows_[0].scales, rows_[1].scales - rows_[0].scales);
    }
    if (matrix_.packed.layout == Layout::exact_codes) return put_scales(lines_.data());
    matrix_.packed.groups.steps != nullptr ? put_multiples() : put_halves();
  }

 private:
  std::byte* block_at(std::int64_t block) const {
    return matrix_.packed.data + (first_row_ * blocks_ + block * panel_rows_) * block_.row_bytes();
  }
  float* line(std::int64_t index) { return lines_.data() + index * panel_rows_; }

  /// Makes `lines_` from `count` words of each row.
  void transpose(const float* words, std::int64_t count) {
    if (std::ssize(lines_) < count * panel_rows_) lines_.resize(count * panel_rows_);
    if (rows_.rows() < panel_rows_) std::ranges::fill(lines_, 0.0F);
    kernels_.transpose_floats({words, count}, rows_.rows(), count, lines_.data(), panel_rows_);
  }

  void make_words(std::int64_t row) {
    const std::uint8_t* codes = rows_[row].codes;
    if (matrix_.cols() % kBlock != 0) {
      padded_.resize(blocks_ * kBlock);
      std::copy_n(codes, matrix_.cols(), padded_.begin());
      codes = padded_.data();
    }
    const std::span words = std::span(words_).subspan(row * row_words_, row_words_);
    auto* bytes = reinterpret_cast<std::uint8_t*>(words.data());
    if (matrix_.packed.layout == Layout::int8) {
      std::transform(codes, codes + blocks_ * kBlock, bytes,
                     [](std::uint8_t code) { return code ^ 0x80; });
      return put_evens_first(words);
    }
    using Maker = void (*)(const std::uint8_t*, std::int64_t, std::uint8_t*);
    static constexpr Maker kMakers[] = {make_planes<2, 0>, make_planes<2, 1>, make_planes<4, 0>,
                                        make_planes<4, 1>, make_planes<4, 2>, nullptr,
                                        make_planes<4, 4>};
    kMakers[scheme_.bits - 2](codes, blocks_, bytes);
  }

  void requantize(std::int64_t row) {
    weights_.resize(blocks_ * kBlock);
    rows_.dequantize(row, weights_.data());
    kernels_.quantize_blocks_to_int8(reinterpret_cast<const std::byte*>(weights_.data()),
                                     DType::float32, blocks_,
                                     reinterpret_cast<std::int8_t*>(&words_[row * row_words_]),
                                     &requantized_scales_[row * blocks_]);
  }

  /// `lines` has a line of scales for each group, and then any of offsets.
  template <class Scale>
  void put_scales(const Scale* lines) const {
    const std::int64_t run = kBlock / block_.parts;
    for (std::int64_t part = 0; part * run < matrix_.cols(); ++part) {
      auto* scales =
          reinterpret_cast<Scale*>(block_at(part / block_.parts) + panel_rows_ * block_.word_bytes);
      for (std::int64_t kind = 0; kind < kinds_; ++kind) {
        std::copy_n(lines + (kind * groups_ + part * run / group_size_) * panel_rows_, panel_rows_,
                    scales + (kind * block_.parts + part % block_.parts) * panel_rows_);
      }
    }
  }

  /// Converts some lines to `halves_`, in the unit that brings each row's values into range.
  void make_halves(std::int64_t first, std::int64_t count) {
    float* units = &matrix_.row_scales[first_row_];
    for (std::int64_t i = first; i < first + count; ++i) {
      const float* values = line(i);
      for (std::int64_t row = 0; row < panel_rows_; ++row)
        units[row] = std::max(units[row], std::fabs(values[row]));
    }
    for (float& unit : std::span(units, panel_rows_)) unit = scale_unit_for({&unit, 1});
    for (std::int64_t i = first; i < first + count; ++i) {
      float* values = line(i);
      for (std::int64_t row = 0; row < panel_rows_; ++row) values[row] /= units[row];
    }
    halves_.resize(count * panel_rows_);
    kernels_.to_float16(line(first), count * panel_rows_, 1, halves_.data());
  }

  void put_halves() {
    if (kinds_ == 2) {
      // The offsets of centred codes are small, and so lose less in float16.
      const auto middle = static_cast<float>(1 << (scheme_.bits - 1));
      kernels_.scale_add(line(0), middle, line(groups_), groups_ * panel_rows_, line(groups_));
    }
    make_halves(0, kinds_ * groups_);
    put_scales(halves_.data());
  }

  void put_multiples() {
    const std::int64_t super_blocks = matrix_.cols() / kSuperBlock;
    const std::int64_t per_super_block = kSuperBlock / group_size_;
    const std::int64_t rows = panel_rows_;
    multiples_.resize(kinds_ * groups_ * rows);
    for (std::int64_t i = 0; i < kinds_ * groups_; ++i) {
      const float* __restrict values = line(i);
      const float* __restrict steps = line(kinds_ * groups_ + i / per_super_block);
      std::int8_t* __restrict multiples = &multiples_[i * rows];
      for (std::int64_t row = 0; row < rows; ++row) {
        const float multiple = values[row] / (steps[row] + (steps[row] == 0 ? 1.0F : 0.0F));
        // The conversion truncates, which rounds a positive number that is a half too large.
        multiples[row] = static_cast<std::int8_t>(static_cast<int>(multiple + 256.5F));
      }
    }
    put_scales(multiples_.data());
    make_halves(kinds_ * groups_, kinds_ * super_blocks);
    Float16* steps = matrix_.packed.groups.steps + first_row_ * kinds_ * super_blocks;
    for (std::int64_t i = 0; i < super_blocks; ++i) {
      for (std::int64_t kind = 0; kind < kinds_; ++kind)
        steps = std::copy_n(&halves_[(kind * super_blocks + i) * rows], rows, steps);
    }
  }

  CpuMatrix& matrix_;
  const Kernels& kernels_;
  QuantScheme scheme_;
  BlockLayout block_;
  std::int64_t blocks_;
  std::int64_t panel_rows_;
  /// The 64-bit words that a row's codes take.
  std::int64_t row_words_;
  std::int64_t group_size_;
  std::int64_t groups_;
  /// 2 if the blocks have offsets as well as scales, and otherwise 1.
  std::int64_t kinds_;
  std::int64_t first_row_ = 0;

  quant::QuantizedRows rows_;
  std::vector<std::uint8_t> padded_;
  std::vector<float> weights_;
  std::vector<float> requantized_scales_;
  std::vector<std::uint64_t> words_;
  std::vector<float> lines_;
  std::vector<Float16> halves_;
  std::vector<std::int8_t> multiples_;
};

}  // namespace

bool CpuBackend::requantizes(const MatrixFormat& format) const {
  return BlockLayout(format).is_requantized;
}

bool CpuBackend::supports(const MatrixFormat& format) const {
  const Layout layout = BlockLayout(format).layout;
  return format.is_quantized() && (has_integers(layout) || layout == Layout::exact_codes);
}

std::shared_ptr<const Matrix> CpuBackend::pack(const MatrixFormat& format,
                                               const quant::QuantizedSource& source) {
  if (!supports(format)) return Backend::pack(format, source);
  const Kernels& kernels = machine_.kernels;
  const QuantScheme& scheme = format.scheme;
  KBIT_CHECK(scheme == source.scheme() && format.rows == source.rows() &&
             format.cols == source.cols());
  const std::shared_ptr<CpuMatrix> matrix = new_matrix(format);
  const BlockLayout block(format);
  const std::int64_t panel_rows = kernels.panel_rows;
  PackedMatrix& packed = matrix->packed;
  // Only the offsets of super-blocks stay as they are: see `put_halves`.
  const bool has_own_offsets = scheme.has_offset && scheme.has_super_blocks;
  packed.values =
      code_values({scheme.codes, scheme.bits, scheme.group_size, has_own_offsets}).data();
  if (has_integers(packed.layout)) {
    matrix->row_scales.resize(round_up(format.rows, panel_rows));
    packed.row_scales = matrix->row_scales.data();
  }
  if (packed.layout == Layout::groups) {
    describe_groups(packed, scheme, block, kernels.panel_rows);
    if (scheme.has_super_blocks) packed.groups.steps = reinterpret_cast<Float16*>(packed.side_data);
  } else if (packed.layout == Layout::codes) {
    packed.table_step = scheme.codes == Codes::e2m1 ? 0.5F : 1;
    is_bitsandbytes(scheme) ? fit_table(packed, kernels)
                            : set_exact_table(packed, packed.table_step, kernels.zero_point);
  }
  if (scheme.has_permutation) {
    // The members of a group usually have the same order, and can then share their input.
    const std::span<const std::int32_t> order = source.column_order();
    if (!last_order_ || !std::ranges::equal(*last_order_, order))
      last_order_ = std::make_shared<std::vector<std::int32_t>>(order.begin(), order.end());
    matrix->column_order = last_order_;
    matrix->input.column_order = last_order_->data();
  }

  std::vector<PanelPacker> packers(machine_.pool.size(), PanelPacker(*matrix, kernels));
  source.for_each_band(panel_rows, [&](Range band) {
    machine_.for_each(divide_up(band.count, panel_rows), panel_rows * format.cols / 8 + 1,
                      [&](std::int64_t panel, int thread) {
                        const std::int64_t first = band.first + panel * panel_rows;
                        packers[thread].pack(source,
                                             {first, std::min(panel_rows, band.end() - first)});
                      });
  });
  return matrix;
}

}  // namespace kbit::cpu
