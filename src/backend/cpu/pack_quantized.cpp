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
  groups.is_signed = scheme.bits == 8 || scheme.codes == Codes::iq4;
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

/// One thread's room for packing a panel.
class PanelPacker {
 public:
  PanelPacker(CpuMatrix& matrix, const Kernels& kernels)
      : matrix_(matrix),
        kernels_(kernels),
        scheme_(matrix.format().scheme),
        writer_(matrix, kernels.panel_rows),
        blocks_(matrix.packed.blocks),
        words_(blocks_ * kBlock / 8),
        floats_(blocks_ * writer_.block().parts),
        halves_(round_up(std::ssize(floats_), kHeadUnit)),
        multiples_(floats_.size()) {
    const int run = kBlock / writer_.block().parts;
    for (std::int64_t col = 0; col < matrix.cols(); col += run)
      group_of_part_.push_back(static_cast<int>(col / scheme_.group_size));
  }

  void pack(const quant::QuantizedSource& source, Range rows) {
    source.read(rows, rows_);
    for (std::int64_t i = 0; i < rows.count; ++i) {
      if (writer_.block().is_requantized) {
        put_requantized(rows.first + i, i);
        continue;
      }
      put_codes(rows.first + i, rows_[i].codes);
      matrix_.packed.groups.steps != nullptr ? put_multiples(rows.first + i, rows_[i])
                                             : put_scales(rows.first + i, rows_[i]);
    }
  }

 private:
  void put_codes(std::int64_t row, const std::uint8_t* codes) {
    if (matrix_.cols() % kBlock != 0) {
      padded_.resize(blocks_ * kBlock);
      std::copy_n(codes, matrix_.cols(), padded_.begin());
      codes = padded_.data();
    }
    auto* bytes = reinterpret_cast<std::uint8_t*>(words_.data());
    if (matrix_.packed.layout == Layout::int8) {
      std::transform(codes, codes + blocks_ * kBlock, bytes,
                     [](std::uint8_t code) { return code ^ 0x80; });
      put_evens_first(words_);
    } else {
      using Maker = void (*)(const std::uint8_t*, std::int64_t, std::uint8_t*);
      static constexpr Maker kMakers[] = {make_planes<2, 0>, make_planes<2, 1>, make_planes<4, 0>,
                                          make_planes<4, 1>, make_planes<4, 2>, nullptr,
                                          make_planes<4, 4>};
      kMakers[scheme_.bits - 2](codes, blocks_, bytes);
    }
    writer_.put_words(row, bytes, blocks_ * writer_.block().word_bytes);
  }

  /// The value of each part of each block, from that of each group.
  std::span<const float> of_parts(const float* values) {
    if (scheme_.group_size * writer_.block().parts == kBlock)
      return {values, group_of_part_.size()};
    for (size_t i = 0; i < group_of_part_.size(); ++i) floats_[i] = values[group_of_part_[i]];
    return {floats_.data(), group_of_part_.size()};
  }

  void put_halves(std::int64_t row, std::span<const float> values, bool are_offsets) {
    kernels_.to_float16(values.data(), std::ssize(values), 1 / matrix_.row_scales[row],
                        halves_.data());
    writer_.put_scales<Float16>(row, {halves_.data(), values.size()}, are_offsets);
  }

  void put_scales(std::int64_t row, const quant::QuantizedRow& own) {
    if (matrix_.packed.layout == Layout::exact_codes)
      return writer_.put_scales(row, of_parts(own.scales));
    const size_t groups = scheme_.groups(matrix_.cols());
    float unit = scale_unit_for({own.scales, groups});
    if (scheme_.has_offset) {
      // The offsets of centred codes are small, and so lose less in float16.
      const auto middle = static_cast<float>(1 << (scheme_.bits - 1));
      for (size_t i = 0; i < groups; ++i) own.offsets[i] += middle * own.scales[i];
      unit = std::max(unit, scale_unit_for({own.offsets, groups}));
    }
    matrix_.row_scales[row] = unit;
    put_halves(row, of_parts(own.scales), false);
    if (scheme_.has_offset) put_halves(row, of_parts(own.offsets), true);
  }

  void put_multiples(std::int64_t row, const quant::QuantizedRow& own) {
    const std::int64_t count = matrix_.cols() / kSuperBlock;
    const std::int64_t kinds = scheme_.has_offset ? 2 : 1;
    const std::int64_t panel_rows = kernels_.panel_rows;
    const std::int64_t parts = std::ssize(multiples_) / count;
    // The steps of the offsets follow those of the scales.
    const float unit = scale_unit_for({own.scale_steps, static_cast<size_t>(kinds * count)});
    matrix_.row_scales[row] = unit;
    kernels_.to_float16(own.scale_steps, kinds * count, 1 / unit, halves_.data());
    Float16* packed_steps = matrix_.packed.groups.steps +
                            row / panel_rows * count * kinds * panel_rows + row % panel_rows;
    for (std::int64_t kind = 0; kind < kinds; ++kind) {
      const float* values = of_parts(kind == 0 ? own.scales : own.offsets).data();
      std::int8_t* multiples = multiples_.data();
      for (std::int64_t i = 0; i < count; ++i, values += parts, multiples += parts) {
        const float step = own.scale_steps[kind * count + i];
        const float inverse = step != 0 ? 1 / step : 0;
        packed_steps[(i * kinds + kind) * panel_rows] = halves_[kind * count + i];
        // The conversion truncates, which rounds a positive number that is a half too large.
        for (std::int64_t j = 0; j < parts; ++j)
          multiples[j] = static_cast<std::int8_t>(static_cast<int>(values[j] * inverse + 256.5F));
      }
      writer_.put_scales<std::int8_t>(row, multiples_, kind == 1);
    }
  }

  void put_requantized(std::int64_t row, std::int64_t index) {
    weights_.resize(blocks_ * kBlock);
    rows_.dequantize(index, weights_.data());
    kernels_.quantize_blocks_to_int8(reinterpret_cast<const std::byte*>(weights_.data()),
                                     DType::float32, blocks_,
                                     reinterpret_cast<std::int8_t*>(words_.data()), floats_.data());
    writer_.put_words(row, words_.data(), blocks_ * kBlock);
    matrix_.row_scales[row] = scale_unit_for(floats_);
    put_halves(row, floats_, false);
  }

  CpuMatrix& matrix_;
  const Kernels& kernels_;
  QuantScheme scheme_;
  PanelWriter writer_;
  std::int64_t blocks_;
  std::vector<int> group_of_part_;
  quant::QuantizedRows rows_;
  std::vector<std::uint8_t> padded_;
  std::vector<float> weights_;
  std::vector<std::uint64_t> words_;
  std::vector<float> floats_;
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
  // Only the offsets of super-blocks stay as they are: see `put_scales`.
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
    scheme.codes == Codes::nf4 || scheme.codes == Codes::fp4
        ? fit_table(packed, kernels)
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
