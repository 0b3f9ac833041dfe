#include "backend/cuda/kernels/attention.h"

#include <algorithm>

#include "backend/cuda/cuda_backend.h"
#include "base/error.h"

namespace kbit::cuda {
namespace {

struct GpuKvCache final : KvCache {
  GpuKvCache(const AttentionShape& shape, Tensor memory)
      : KvCache(shape), heads(std::move(memory)) {}
  Tensor heads;
};

AttentionTask task_of(const AttentionShape& shape, const BatchLayout& layout,
                      const AttentionParams& params) {
  return {shape,
          narrow(layout.positions.rows()),
          layout.positions.data<std::int32_t>(),
          layout.sequences.data<SequenceRows>(),
          narrow(layout.sequences.rows()),
          params.scale,
          params.softcap,
          params.slopes.data<float>(),
          params.window};
}

/// The tensor with a row for each head.
Rows heads_of(const Tensor& tensor, const AttentionShape& shape) {
  return {tensor.data<std::byte>(), shape.head_dim, tensor.dtype()};
}

Tensor padded_heads(CudaBackend& gpu, const Tensor& x, const AttentionTask& task) {
  const int dim = task.shape.head_dim;
  Tensor heads = gpu.temporary(DType::bfloat16, x.rows() * x.cols() / dim, task.padded_dim());
  gpu.combine({heads_of(x, task.shape), rows_of(heads), narrow(heads.rows()), dim,
               task.padded_dim() - dim});
  return heads;
}

}  // namespace

std::uint64_t CudaBackend::kv_block_bytes(const AttentionShape& shape, DType dtype) const {
  if (dtype == DType::int8) {
    throw error("--kv-cache-dtype int8 is not supported on {}", info().device)
        .cure("use --kv-cache-dtype auto, or --device cpu");
  }
  if (shape.head_dim > kMaxHeadDim) {
    throw error("the model's attention heads have {} values, and on a GPU the most is {}",
                shape.head_dim, kMaxHeadDim)
        .cure("use --device cpu");
  }
  return std::int64_t{2} * kKvBlockTokens * shape.kv_heads * round_up(shape.head_dim, kVecSize) *
         float_bytes(dtype);
}

std::unique_ptr<KvCache> CudaBackend::make_kv_cache(const AttentionShape& shape, DType dtype,
                                                    int blocks) {
  const std::int64_t cols = round_up(shape.head_dim, kVecSize);
  const auto bytes = static_cast<std::int64_t>(blocks * kv_block_bytes(shape, dtype));
  return std::make_unique<GpuKvCache>(shape,
                                      allocate(dtype, bytes / float_bytes(dtype) / cols, cols));
}

Tensor CudaBackend::attention(const Tensor& qkv, KvCache& cache, const BatchLayout& layout,
                              const AttentionParams& params) {
  const AttentionShape& shape = cache.shape();
  const CachedTask task{task_of(shape, layout, params), rows_of(qkv),
                        rows_of(static_cast<GpuKvCache&>(cache).heads),
                        layout.block_table.data<std::int32_t>()};
  const std::int64_t heads = qkv.rows() * shape.heads;
  Tensor y = temporary(DType::float32, qkv.rows(), shape.query_width());
  if (heads == 0) return y;
  stream_->launch(StoreKv{task}, vec8s_for(qkv.rows() * 2 * shape.kv_heads, shape.head_dim));
  if (task.cache.dtype == DType::float32) {
    stream_->launch(Float32Attention{task, heads_of(y, shape)}, warps_for(heads));
    return y;
  }

  // Sequence lengths stay on the device, so the split count depends only on the batch size.
  Grid grid{blocks_for(task.tokens, task.group(), task.sequence_count), shape.kv_heads};
  grid.z = std::clamp<std::int64_t>(2 * properties().processors / (grid.x * grid.y), 1, kMaxSplits);
  const int width = tile_width(shape.head_dim);
  if (grid.z == 1) {
    stream_->launch(PagedAttention{task, heads_of(y, shape)}, grid, width);
    return y;
  }
  const Tensor parts = temporary(DType::float32, heads * grid.z, shape.head_dim);
  const Tensor lses = temporary(DType::float32, heads, grid.z);
  stream_->launch(PagedAttention{task, rows_of(parts), lses.data<float>()}, grid, width);
  stream_->launch(MergeSplits{rows_of(parts), lses.data<float>(), narrow(grid.z),
                              heads_of(y, shape), shape.head_dim},
                  {heads});
  return y;
}

Tensor CudaBackend::attention_backward(const Tensor& qkv, const AttentionShape& shape,
                                       const BatchLayout& layout, const AttentionParams& params,
                                       const Tensor& dy) {
  Tensor dx = temporary(DType::float32, qkv.rows(), qkv.cols());
  const Tensor summaries = temporary(DType::uint8, qkv.rows() * shape.heads, sizeof(SlotSummary));
  BackwardTask task{task_of(shape, layout, params),
                    {},
                    heads_of(dy, shape),
                    heads_of(dx, shape),
                    summaries.data<SlotSummary>()};
  // Gradients are too small for float16.
  if (qkv.dtype() == DType::float32 || !properties().has_bfloat16()) {
    const Tensor exact = qkv.dtype() == DType::float32 ? qkv : expand(qkv);
    task.qkv = heads_of(exact, shape);
    stream_->launch(Float32QueryGradients{task}, warps_for(qkv.rows() * shape.heads));
    stream_->launch(Float32KeyGradients{task}, warps_for(qkv.rows() * shape.kv_heads));
    return dx;
  }
  const Tensor narrow_qkv = padded_heads(*this, qkv, task);
  const Tensor narrow_dy = padded_heads(*this, dy, task);
  task.qkv = rows_of(narrow_qkv);
  task.dy = rows_of(narrow_dy);
  const auto grid_for = [&](int per_token) {
    return Grid{blocks_for(task.tokens, per_token, task.sequence_count) * shape.kv_heads,
                divide_up(shape.head_dim, kGradientWidth)};
  };
  stream_->launch(QueryGradients{task}, grid_for(task.group()), tile_width(shape.head_dim));
  stream_->launch(KeyGradients{task}, grid_for(1), tile_width(shape.head_dim));
  return dx;
}

}  // namespace kbit::cuda
