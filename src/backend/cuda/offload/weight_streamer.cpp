#include "backend/cuda/offload/weight_streamer.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "backend/cpu/panel_writer.h"
#include "base/error.h"
#include "base/log.h"

namespace kbit::cuda {
namespace {

static_assert(cpu::kBlock == kTileCols, "a block of the CPU's layout becomes a tile's columns");

/// The CPU back end starts each matrix on a cache line.
constexpr std::int64_t kHostAlignment = 64;

size_t aligned_size(size_t bytes) {
  return round_up(static_cast<std::int64_t>(bytes), kHostAlignment);
}

std::span<const std::byte> row_scale_bytes(const cpu::CpuMatrix& matrix) {
  return std::as_bytes(std::span(matrix.row_scales));
}

std::span<const std::byte> column_order_bytes(const cpu::CpuMatrix& matrix) {
  if (!matrix.column_order) return {};
  return std::as_bytes(std::span(*matrix.column_order));
}

/// The format of a streamed matrix after it has been dequantized.
MatrixFormat dense_format_of(const MatrixFormat& format, const Properties& device) {
  const DType half = device.has_bfloat16() ? DType::bfloat16 : DType::float16;
  const bool may_round = format.is_quantized() && format.compute == Compute::fast;
  return {.rows = format.rows,
          .cols = format.cols,
          .dtype = may_round ? half : format.dense_type(),
          .compute = format.compute};
}

std::int64_t padded_rows_of(const MatrixFormat& format) {
  return round_up(format.rows, 2 * kPanelRows);
}

std::int64_t dense_bytes_of(const MatrixFormat& dense) {
  return padded_rows_of(dense) * round_up(dense.cols, kTileCols) * float_bytes(dense.dtype);
}

/// Describes a matrix whose blocks have been copied to `data`, apart from its side arrays.
StreamedMatrix describe_streamed(const cpu::CpuMatrix& matrix, const std::byte* data,
                                 int panel_rows) {
  const cpu::PackedMatrix& packed = matrix.packed;
  const cpu::BlockLayout block(matrix.format());
  KBIT_CHECK(packed.layout != cpu::Layout::bit_planes);
  const bool has_groups = packed.layout == cpu::Layout::groups;
  StreamedMatrix streamed{.data = data,
                          .padded_rows = narrow(padded_rows_of(matrix.format())),
                          .rows = narrow(matrix.rows()),
                          .cols = narrow(matrix.cols()),
                          .blocks = packed.blocks,
                          .panel_rows = panel_rows,
                          .row_bytes = narrow(block.row_bytes()),
                          .code_bytes = narrow(block.word_bytes),
                          .layout = packed.layout,
                          .low_bits = has_groups ? packed.groups.low_bits : 4,
                          .high_bits = has_groups ? packed.groups.high_bits : 0,
                          .parts = block.parts,
                          .has_offsets = block.offsets != 0,
                          .has_table = !has_groups || packed.groups.has_table};
  if (packed.groups.steps != nullptr)
    streamed.steps = reinterpret_cast<const Float16*>(data + (packed.side_data - packed.data));
  if (packed.values != nullptr)
    std::copy_n(packed.values, std::size(streamed.values), streamed.values);
  return streamed;
}

}  // namespace

std::uint64_t WeightStreamer::workspace_bytes(const MatrixFormat& format, std::uint64_t host_bytes,
                                              const Properties& device) {
  return CopyStream::kBuffers * host_bytes + dense_bytes_of(dense_format_of(format, device));
}

void WeightStreamer::pin(WeightPages& memory) {
  if (memory.pinned_bytes >= memory.used_bytes) return;
  memory.pin.reset();
  memory.pin = gpu_.memory().pin(memory.pages->data(), memory.used_bytes);
  memory.pinned_bytes = memory.used_bytes;
  if (!memory.pin && !std::exchange(has_warned_, true))
    log::warning("the system refuses to pin the weights in host memory, so they stream slowly");
}

WeightStreamer::Buffer& WeightStreamer::prepare(int buffer, size_t block_bytes, size_t side_bytes) {
  Buffer& own = buffers_.at(buffer);
  gpu_.stream().device().copy_stream().wait(buffer);
  if (own.on_device.bytes() < block_bytes + side_bytes) {
    own.on_device = {};
    own.on_device =
        gpu_.allocate(DType::uint8, 1, static_cast<std::int64_t>(block_bytes + side_bytes));
    // The main stream's earlier work may still use pooled memory.
    gpu_.wait();
  }
  if (own.side_capacity < side_bytes) {
    own.side_arrays = gpu_.memory().pinned(side_bytes);
    own.side_capacity = side_bytes;
  }
  return own;
}

WeightStreamer::Transfer WeightStreamer::send(std::vector<Weights> weights) {
  size_t block_bytes = 0;
  size_t side_bytes = 0;
  for (const Weights& part : weights) {
    const OffloadedMatrix& matrix = as_offloaded(*part.matrix);
    pin(*matrix.memory);
    block_bytes += aligned_size(matrix.bytes);
    side_bytes += row_scale_bytes(*matrix.host).size() + column_order_bytes(*matrix.host).size();
  }
  Transfer transfer{next_buffer_, std::move(weights)};
  next_buffer_ = (next_buffer_ + 1) % CopyStream::kBuffers;
  const Buffer& buffer = prepare(transfer.buffer, block_bytes, side_bytes);

  auto* next = buffer.on_device.data<std::byte>();
  Upload side{next + block_bytes, buffer.side_arrays.get(), 0};
  const auto add_side_array = [&](std::span<const std::byte> array) -> const void* {
    if (array.empty()) return nullptr;
    std::memcpy(buffer.side_arrays.get() + side.bytes, array.data(), array.size());
    return side.target + std::exchange(side.bytes, side.bytes + array.size());
  };
  std::vector<Upload> uploads;
  const WeightPages* last_memory = nullptr;
  for (const Weights& part : transfer.weights) {
    const OffloadedMatrix& matrix = as_offloaded(*part.matrix);
    const cpu::CpuMatrix& host = *matrix.host;
    const bool continues = std::exchange(last_memory, matrix.memory.get()) == matrix.memory.get() &&
                           uploads.back().source + uploads.back().bytes == host.packed.data;
    if (!continues) uploads.push_back({next, host.packed.data, 0});
    uploads.back().bytes += aligned_size(matrix.bytes);
    StreamedMatrix& streamed =
        transfer.matrices.emplace_back(describe_streamed(host, next, panel_rows_));
    streamed.row_scales = static_cast<const float*>(add_side_array(row_scale_bytes(host)));
    streamed.order = static_cast<const std::int32_t*>(add_side_array(column_order_bytes(host)));
    next += aligned_size(matrix.bytes);
  }
  if (side.bytes > 0) uploads.push_back(side);
  gpu_.stream().device().copy_stream().upload(transfer.buffer, uploads);
  return transfer;
}

std::vector<Weights> WeightStreamer::receive(Transfer transfer) {
  std::int64_t bytes = 0;
  for (const Weights& part : transfer.weights)
    bytes += dense_bytes_of(dense_format_of(part.matrix->format(), gpu_.properties()));
  const Tensor memory = gpu_.temporary(DType::uint8, 1, bytes);
  std::int64_t first = 0;
  std::int64_t threads = 0;
  for (size_t i = 0; i < transfer.weights.size(); ++i) {
    StreamedMatrix& streamed = transfer.matrices[i];
    const MatrixFormat format =
        dense_format_of(transfer.weights[i].matrix->format(), gpu_.properties());
    auto dense = std::make_shared<GpuMatrix>(format);
    dense->memory = memory.columns(first, dense_bytes_of(format));
    dense->packed = {.data = dense->memory.data<std::byte>(),
                     .rows = streamed.rows,
                     .cols = streamed.cols,
                     .tiles = streamed.blocks,
                     .layout = Layout::dense,
                     .dtype = format.dtype,
                     .rounding = operand_type(format.compute)};
    streamed.target = dense->packed.as_rows();
    first += dense->memory.cols();
    threads = std::max(threads, std::int64_t{streamed.padded_rows} * streamed.blocks);
    transfer.weights[i].matrix = std::move(dense);
  }
  const std::span matrices(transfer.matrices);
  const Tensor table = gpu_.send(matrices.data(), matrices.size_bytes());

  // Events order only what has been launched, so no command may be waiting to join a graph.
  Stream& main = gpu_.stream();
  main.flush();
  CopyStream& copies = main.device().copy_stream();
  copies.acquire(transfer.buffer);
  main.launch(DequantizeStreamed{table.data<StreamedMatrix>()},
              {threads_for(threads).x, std::ssize(matrices)});
  copies.release(transfer.buffer);
  main.launch(Fence(), {});
  return std::move(transfer.weights);
}

}  // namespace kbit::cuda
