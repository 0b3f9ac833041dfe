#include "backend/cuda/pack.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <memory>
#include <numeric>
#include <utility>

#include "backend/cuda/cuda_backend.h"
#include "base/error.h"

namespace kbit::cuda {
namespace {

/// Whether an unquantized matrix is held in 8 bits.
bool is_rounded_to_int8(const MatrixFormat& format) {
  return !format.is_quantized() && format.may_quantize && format.compute == Compute::fast &&
         format.cols % kTileCols == 0;
}

QuantScheme scheme_in_memory(const MatrixFormat& format) {
  if (is_rounded_to_int8(format)) return {Codes::integer, 8, QuantizeAndPack::kGroupSize};
  return format.scheme;
}

/// The log2 of the group size in memory. A group whose size is no power of two is stored as several
/// that repeat its scale.
int group_shift(const MatrixFormat& format) {
  constexpr int kWholeRow = 30;
  const int size = scheme_in_memory(format).group_size;
  return size >= format.cols ? kWholeRow : std::countr_zero(static_cast<unsigned>(size));
}

Layout bitsandbytes_layout(const QuantScheme& scheme) {
  // Blocks that end inside a half of a tile would need a scale for every weight.
  if (scheme.has_offset || scheme.has_super_blocks || scheme.group_size % kHalfTileCols != 0)
    return Layout::dense;
  return scheme.group_size % kTileCols == 0 ? Layout::codes : Layout::split_codes;
}

/// A matrix's descriptor without its pointers, and where its arrays start in its memory.
struct MatrixPlan {
  PackedMatrix packed;
  std::int64_t scales = 0;
  std::int64_t groups = 0;
  std::int64_t multiples = 0;
  std::int64_t bytes = 0;
};

MatrixPlan plan_matrix(const MatrixFormat& format) {
  const QuantScheme scheme = scheme_in_memory(format);
  const Layout layout = layout_for(format);
  const std::int64_t rows = round_up(format.rows, 2 * kPanelRows);
  const std::int64_t cols = round_up(format.cols, kTileCols);
  MatrixPlan plan{
      {.rows = narrow(format.rows),
       .cols = narrow(format.cols),
       .tiles = narrow(cols / kTileCols),
       .layout = layout,
       .dtype = format.dense_type(),
       .rounding = layout == Layout::int8 ? DType::float32 : operand_type(format.compute),
       .is_llm_int8 = format.is_llm_int8(),
       .outlier_threshold = format.outlier_threshold}};
  PackedMatrix& packed = plan.packed;
  const auto reserve = [&](std::int64_t count, int bits) {
    return std::exchange(plan.bytes, plan.bytes + count * bits / 8);
  };
  if (layout == Layout::dense) {
    reserve(rows * cols, 8 * float_bytes(packed.dtype));
    return plan;
  }
  reserve(rows * cols, code_bits(layout));
  plan.scales = reserve(rows, 32);
  if (!has_groups(layout)) return plan;

  // Only fast arithmetic may round the scales.
  packed.dtype = format.compute == Compute::fast ? DType::float16 : DType::float32;
  packed.has_offset = scheme.has_offset;
  // Codes with offsets are centred before those are rounded, which makes them much smaller.
  const bool is_centred =
      !scheme.has_offset || (packed.dtype == DType::float16 && !scheme.has_super_blocks);
  if (scheme.codes == Codes::integer && is_centred)
    packed.zero_point = static_cast<float>(1 << (scheme.bits - 1));
  const auto reserve_groups = [&](GroupValues& values, int shift, int bits) {
    values = {.shift = shift, .count = narrow(divide_up(cols, std::int64_t{1} << shift))};
    return reserve(rows / kPanelRows * values.count * packed.group_stride(), bits);
  };
  constexpr int kSuperBlockShift = std::countr_zero(unsigned{kSuperBlock});
  int shift = scheme.has_super_blocks ? kSuperBlockShift : group_shift(format);
  if (layout == Layout::codes) shift = std::countr_zero(unsigned{kTileCols});
  if (layout == Layout::split_codes) shift = std::countr_zero(unsigned{kHalfTileCols});
  plan.groups = reserve_groups(packed.groups, shift, 8 * float_bytes(packed.dtype));
  if (scheme.has_super_blocks)
    plan.multiples = reserve_groups(packed.multiples, group_shift(format), 8);
  return plan;
}

std::shared_ptr<GpuMatrix> cleared_matrix(CudaBackend& gpu, const MatrixFormat& format) {
  const MatrixPlan plan = plan_matrix(format);
  auto matrix = std::make_shared<GpuMatrix>(format);
  matrix->memory = gpu.allocate(DType::uint8, 1, plan.bytes);
  gpu.clear(matrix->memory);
  PackedMatrix& packed = matrix->packed = plan.packed;
  packed.data = matrix->memory.data<std::byte>();
  const auto at = [&](std::int64_t start) { return start != 0 ? packed.data + start : nullptr; };
  packed.scales = reinterpret_cast<float*>(at(plan.scales));
  packed.groups.data = at(plan.groups);
  packed.multiples.data = at(plan.multiples);
  return matrix;
}

void write_row_scales(CudaBackend& gpu, const PackedMatrix& matrix, std::int64_t first_row,
                      std::span<const float> scales) {
  gpu.stream().write(reinterpret_cast<std::byte*>(matrix.scales + first_row), scales.data(),
                     scales.size_bytes());
}

void launch_pack_tiles(CudaBackend& gpu, const PackTiles& band) {
  gpu.stream().launch(band, warps_for(divide_up(band.rows, kPanelRows) * band.matrix.tiles));
}

/// NaNs among the values are ignored.
float largest_magnitude(const float* values, std::int64_t count) {
  float largest = 0;
  for (std::int64_t i = 0; values != nullptr && i < count; ++i)
    largest = std::max(largest, std::fabs(values[i]));
  return largest;
}

bool has_e4m3_nan(std::span<const std::uint8_t> codes) {
  std::uint8_t largest = 0;
  for (const std::uint8_t code : codes) largest = std::max<std::uint8_t>(largest, code & 0x7F);
  return largest == 0x7F;
}

/// A bound on the magnitudes of a row's weights and steps, or NaN if one of its codes is NaN.
float bound_of(const quant::QuantizedRows& rows, std::int64_t index, float largest_value) {
  const quant::ConstQuantizedRow row = rows[index];
  if (rows.scheme().codes == Codes::e4m3 && has_e4m3_nan(std::span(row.codes, rows.cols())))
    return NAN;
  const std::int64_t groups = rows.scheme().groups(rows.cols());
  const std::int64_t steps = rows.cols() / kSuperBlock;
  return std::max({largest_magnitude(row.scales, groups) * largest_value +
                       largest_magnitude(row.offsets, groups),
                   largest_magnitude(row.scale_steps, steps),
                   largest_magnitude(row.offset_steps, steps)});
}

/// The power of two that takes `bound` to just under 2^14. A NaN stays, and so reaches the results.
float row_scale_for(float bound) {
  if (std::isnan(bound)) return bound;
  return std::ldexp(1.0F, std::clamp(std::ilogb(bound), -100, 127) - 13);
}

}  // namespace

Layout layout_for(const MatrixFormat& format) {
  const QuantScheme& scheme = format.scheme;
  if (!format.is_quantized())
    return is_rounded_to_int8(format) ? Layout::grouped_int8 : Layout::dense;
  if (scheme.codes == Codes::llm_int8) return Layout::int8;
  if (scheme.codes == Codes::nf4 || scheme.codes == Codes::fp4) return bitsandbytes_layout(scheme);
  if (1 << group_shift(format) < kLaneCols) return Layout::dense;
  if (scheme.codes == Codes::e4m3) return Layout::grouped_e4m3;
  if (scheme.codes != Codes::integer) return Layout::grouped_table;
  if (scheme.bits <= 4) return Layout::grouped_int4;
  if (scheme.bits == 5) return Layout::grouped_int5;
  return scheme.bits == 6 ? Layout::grouped_int6 : Layout::grouped_int8;
}

void BandPacker::pack(const quant::QuantizedSource& source, GpuMatrix& matrix) {
  if (source.scheme().has_permutation) {
    matrix.order = send_order(source.column_order());
    matrix.packed.order = matrix.order.data<std::int32_t>();
  }
  source.for_each_band(kPanelRows, [&](Range rows) {
    std::vector<float> bounds = read_band(source, rows);
    matrix.largest = std::max(matrix.largest, largest_magnitude(bounds.data(), rows.count));
    std::ranges::transform(bounds, bounds.begin(), row_scale_for);
    write_row_scales(gpu_, matrix.packed, rows.first, bounds);
    send_band(rows.first, matrix.packed);
  });
}

std::vector<float> BandPacker::read_band(const quant::QuantizedSource& source, Range rows) {
  const QuantScheme& scheme = source.scheme();
  const float largest_value = largest_magnitude(code_values(scheme).data(), 1 << scheme.bits);
  band_.reshape(scheme, rows.count, source.cols());
  std::vector<float> bounds(rows.count);
  pool_.run(divide_up(rows.count, kPanelRows), [&](std::int64_t panel, int /*thread*/) {
    const std::int64_t first = panel * kPanelRows;
    const std::int64_t count = std::min<std::int64_t>(kPanelRows, rows.count - first);
    source.fill({rows.first + first, count}, band_, first);
    for (std::int64_t row = first; row < first + count; ++row)
      bounds[row] = bound_of(band_, row, largest_value);
  });
  return bounds;
}

void BandPacker::send_band(std::int64_t first_row, const PackedMatrix& matrix) {
  // A row's scales, offsets and steps lie together, and so do consecutive rows.
  const quant::QuantizedRow row = band_[0];
  const std::int64_t stride = band_[1].scales - row.scales;
  const Tensor codes = gpu_.send(row.codes, band_.rows() * band_.cols());
  const Tensor floats = gpu_.send(row.scales, band_.rows() * stride * sizeof(float));
  const auto sent = [&](const float* values) {
    return values != nullptr ? floats.data<float>() + (values - row.scales) : nullptr;
  };
  launch_pack_tiles(gpu_, {.codes = codes.data<std::uint8_t>(),
                           .scales = sent(row.scales),
                           .offsets = sent(row.offsets),
                           .scale_steps = sent(row.scale_steps),
                           .offset_steps = sent(row.offset_steps),
                           .stride = stride,
                           .group_size = band_.scheme().group_size,
                           .first_row = narrow(first_row),
                           .rows = narrow(band_.rows()),
                           .matrix = matrix});
}

Tensor BandPacker::send_order(std::span<const std::int32_t> order) {
  std::vector<std::int32_t> padded(round_up(std::ssize(order), kTileCols));
  std::iota(padded.begin(), padded.end(), 0);
  std::ranges::copy(order, padded.begin());
  if (padded != order_) {
    device_order_ = gpu_.allocate(DType::int32, 1, std::ssize(padded));
    gpu_.write(device_order_, padded.data());
    order_ = std::move(padded);
  }
  return device_order_;
}

bool CudaBackend::supports(const MatrixFormat& format) const {
  return format.is_quantized() && layout_for(format) != Layout::dense;
}

std::uint64_t CudaBackend::packed_bytes(const MatrixFormat& format) const {
  const bool has_order = format.scheme.has_permutation && supports(format);
  return memory_.lasting_bytes(plan_matrix(format).bytes) +
         (has_order ? round_up(format.cols, kTileCols) * sizeof(std::int32_t) : 0);
}

// Every form of `pack` ends by waiting, so that no later kernel prefetches unfinished weights.

std::shared_ptr<const Matrix> CudaBackend::pack(const MatrixFormat& format, WeightSource& source) {
  KBIT_CHECK(!supports(format));
  const std::shared_ptr<GpuMatrix> matrix = cleared_matrix(*this, format);
  source.for_each_band(1, [&](std::int64_t row, HostMatrix band) {
    const Tensor weights = send(band);
    if (is_rounded_to_int8(format)) {
      stream_->launch(QuantizeAndPack{rows_of(weights), narrow(row), matrix->packed}, {band.rows});
    } else {
      combine({rows_of(weights), matrix->packed.as_rows().from(row, 0), narrow(band.rows),
               narrow(band.cols)});
    }
  });
  if (is_rounded_to_int8(format)) {
    std::vector<float> row_scales(format.rows);
    stream_->read(reinterpret_cast<const std::byte*>(matrix->packed.scales), row_scales.data(),
                  row_scales.size() * sizeof(float));
    matrix->largest = 0x1p14F * largest_magnitude(row_scales.data(), format.rows);
  }
  wait();
  return matrix;
}

std::shared_ptr<const Matrix> CudaBackend::pack(const MatrixFormat& format,
                                                const quant::QuantizedSource& source) {
  if (!supports(format)) return WeightOps::pack(format, source);
  KBIT_CHECK(source.scheme() == format.scheme && source.rows() == format.rows &&
             source.cols() == format.cols);
  const std::shared_ptr<GpuMatrix> matrix = cleared_matrix(*this, format);
  const std::int64_t table =
      std::ranges::find(kTableCodes, format.scheme.codes) - kTableCodes.begin();
  if (table < books_.rows()) matrix->packed.book = books_.data<float>(table);
  if (!packer_) packer_.emplace(*this, threads_);
  packer_->pack(source, *matrix);
  wait();
  return matrix;
}

std::shared_ptr<const Matrix> CudaBackend::pack(const MatrixFormat& format,
                                                const quant::Int8Matrix& source,
                                                std::int64_t first_row) {
  const std::shared_ptr<GpuMatrix> matrix = cleared_matrix(*this, format);
  const std::span scales = std::span(source.scales).subspan(first_row, format.rows);
  matrix->largest = largest_magnitude(scales.data(), format.rows);
  write_row_scales(*this, matrix->packed, 0, scales);
  const Tensor codes = send(&source.codes[first_row * format.cols], format.rows * format.cols);
  launch_pack_tiles(
      *this,
      {.codes = codes.data<std::uint8_t>(), .rows = narrow(format.rows), .matrix = matrix->packed});
  wait();
  return matrix;
}

}  // namespace kbit::cuda
