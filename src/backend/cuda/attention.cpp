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
          params.window,
          params.sinks.data<float>(),
          layout.unused_queries.data<std::int32_t>()};
}

CachedTask cached_task(const Rows& x, const KvCache& cache, const BatchLayout& layout,
                       const AttentionParams& params) {
  return {task_of(cache.shape(), layout, params), x,
          rows_of(static_cast<const GpuKvCache&>(cache).heads),
          layout.block_table.data<std::int32_t>()};
}

/// The tensor with a row for each head.
Rows heads_of(const Tensor& tensor, const AttentionShape& shape) {
  return {tensor.data<std::byte>(), shape.head_dim, tensor.dtype()};
}

Tensor padded_heads(CudaBackend& gpu, const Tensor& x, const AttentionTask& task, DType dtype) {
  const int dim = task.shape.head_dim;
  Tensor heads = gpu.temporary(dtype, x.rows() * x.cols() / dim, task.padded_dim());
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
  return shape.cached_width() / shape.head_dim * kKvBlockTokens *
         round_up(shape.head_dim, kVecSize) * float_bytes(dtype);
}

std::unique_ptr<KvCache> CudaBackend::make_kv_cache(const AttentionShape& shape, DType dtype,
                                                    int blocks) {
  const std::int64_t cols = round_up(shape.head_dim, kVecSize);
  const auto bytes = static_cast<std::int64_t>(blocks * kv_block_bytes(shape, dtype));
  return std::make_unique<GpuKvCache>(shape,
                                      allocate(dtype, bytes / float_bytes(dtype) / cols, cols));
}

void CudaBackend::store_kv(const Tensor& x, KvCache& cache, const BatchLayout& layout) {
  const AttentionShape& shape = cache.shape();
  const Rows keys = rows_of(x).from(0, x.cols() - shape.cached_width());
  const StoreKv task{cached_task(keys, cache, layout, {})};
  stream_->launch(task, vec8s_for(x.rows() * task.stored_heads(), shape.head_dim));
}

void CudaBackend::rope_and_store_kv(const Tensor& qkv, const Tensor& table, RopeStyle style,
                                    KvCache& cache, const BatchLayout& layout) {
  const AttentionShape& shape = cache.shape();
  const RopeAndStoreKv task{cached_task(rows_of(qkv), cache, layout, {}),
                            angles_of(table, shape, style, RopeDirection::forward)};
  stream_->launch(
      task, threads_for(qkv.rows() * (shape.heads + task.stored_heads()) * task.padded_dim() / 2));
}

Tensor CudaBackend::attend(const Tensor& x, const KvCache& cache, const BatchLayout& layout,
                           const AttentionParams& params) {
  const AttentionShape& shape = cache.shape();
  CachedTask task = cached_task(rows_of(x), cache, layout, params);
  const std::int64_t heads = x.rows() * shape.heads;
  const int dim = shape.value_dim();
  Tensor y = temporary(DType::float32, x.rows(), shape.output_width());
  if (heads == 0) return y;
  const Rows y_heads{y.data<std::byte>(), dim};
  if (task.cache.dtype == DType::float32) {
    stream_->launch(Float32Attention{task, y_heads},
                    {warps_for(heads).x, divide_up(dim, kSumWidth)});
    return y;
  }

  const int width = tile_width(shape.head_dim);
  Tensor narrow_x;
  if (width == kSlicedHeads) {
    KBIT_CHECK(x.cols() % shape.head_dim == 0);
    narrow_x = padded_heads(*this, x, task, DType::float16);
    task.x = rows_of(narrow_x.reshaped(x.rows(), x.cols() / shape.head_dim * task.padded_dim()));
  }
  // Sequence lengths stay on the device, so the split count depends only on the batch size.
  Grid grid{blocks_for(task.tokens, task.group(), task.sequence_count),
            shape.kv_heads * divide_up(dim, kSumWidth)};
  grid.z = std::clamp<std::int64_t>(2 * properties().processors / (grid.x * grid.y), 1, kMaxSplits);
  if (grid.z == 1) {
    stream_->launch(PagedAttention{task, y_heads}, grid, width);
    return y;
  }
  const Tensor parts = temporary(DType::float32, heads * grid.z, dim);
  const Tensor lses = temporary(DType::float32, heads, grid.z);
  stream_->launch(PagedAttention{task, rows_of(parts), lses.data<float>()}, grid, width);
  stream_->launch(MergeSplits{rows_of(parts), lses.data<float>(), narrow(grid.z), y_heads, dim},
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
    const auto warps_by_parts = [&](int heads) {
      return Grid{warps_for(qkv.rows() * heads).x, divide_up(shape.head_dim, kSumWidth)};
    };
    stream_->launch(Float32QueryGradients{task}, warps_by_parts(shape.heads));
    stream_->launch(Float32KeyGradients{task}, warps_by_parts(shape.kv_heads));
    return dx;
  }
  if (layout.unused_queries) clear(dx);
  const Tensor narrow_qkv = padded_heads(*this, qkv, task, DType::bfloat16);
  const Tensor narrow_dy = padded_heads(*this, dy, task, DType::bfloat16);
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
