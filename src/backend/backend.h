// The kernel interface: everything that a device must be able to do.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backend/attention.h"
#include "backend/matrix.h"
#include "backend/sampling.h"
#include "backend/tensor.h"
#include "quant/four_bit.h"
#include "quant/int8.h"

namespace kbit {

/// y = weight * x / sqrt(mean(x²) + epsilon), for each row.
struct RmsNorm {
  /// [1, cols]
  Tensor weight;
  float epsilon = 0;
};

/// y = x · matrixᵀ + bias.
struct Weights {
  std::shared_ptr<const Matrix> matrix;
  /// [1, matrix->rows()], or absent.
  Tensor bias;
};

enum class Activation { none, silu };

/// The steps around a group of products, which a back end may fuse with them.
struct LinearOptions {
  /// Applied to the input first.
  const RmsNorm* norm = nullptr;
  /// If set, the group is a gate and an up projection, and the result `activation(gate) * up`.
  Activation gated_by = Activation::none;
  /// Added last, if present.
  Tensor residual;
};

struct DeviceInfo {
  std::string device;
  /// Empty if the device has no choice of instruction set.
  std::string isa;
  int threads = 1;
};

/// A device and its kernels. Calls take effect in order, and come from one thread at a time.
/// Activations are float32, and ids int32. No row of a result depends on the other rows of the
/// batch, to the last bit.
class Backend {
 public:
  virtual ~Backend() = default;
  virtual DeviceInfo info() const = 0;
  /// Measures how fast the device reads its memory, in bytes a second.
  virtual double measure_bandwidth() = 0;

  // Memory.

  /// An uninitialized tensor for an intermediate result. Its memory is reused, never returned.
  virtual Tensor temporary(DType dtype, std::int64_t rows, std::int64_t cols) = 0;
  /// An uninitialized tensor that is meant to last.
  virtual Tensor allocate(DType dtype, std::int64_t rows, std::int64_t cols) = 0;
  /// A read-only table that may stay where it is, kept alive by `owner`, for `take_rows`.
  virtual Tensor borrow(const HostMatrix& table, std::shared_ptr<const void> owner) = 0;
  virtual void write(const Tensor& target, const void* source) = 0;
  virtual void read(const Tensor& source, void* target) = 0;

  // Loading.

  /// Fills `matrix`, whose storage and block size are set, with bitsandbytes' codes and scales.
  virtual void quantize(WeightSource& source, quant::FourBitMatrix& matrix) = 0;
  virtual void quantize(WeightSource& source, quant::Int8Matrix& matrix) = 0;
  virtual std::shared_ptr<const Matrix> pack(const MatrixFormat& format, WeightSource& source) = 0;
  virtual std::shared_ptr<const Matrix> pack(const MatrixFormat& format,
                                             const quant::FourBitMatrix& source) = 0;
  virtual std::shared_ptr<const Matrix> pack(const MatrixFormat& format,
                                             const quant::Int8Matrix& source) = 0;
  virtual std::uint64_t packed_bytes(const MatrixFormat& format) const = 0;

  virtual std::unique_ptr<KvCache> make_cache(const AttentionShape& shape, Compute compute,
                                              int pages) = 0;
  virtual std::uint64_t page_bytes(const AttentionShape& shape, Compute compute) const = 0;

  // The forward pass.

  /// The rows of `table` that `indices` [n, 1] names, as float32.
  virtual Tensor take_rows(const Tensor& table, const Tensor& indices) = 0;
  virtual Tensor rms_norm(const Tensor& x, const RmsNorm& norm) = 0;
  /// The products of `x` with each member of `group`, side by side.
  virtual Tensor linear(const Tensor& x, std::span<const Weights> group,
                        const LinearOptions& options) = 0;
  /// For positions [n, 1] and frequencies [1, f]: [n, 2f], the cosines and then the sines.
  virtual Tensor rotary_table(const Tensor& positions, const Tensor& frequencies) = 0;
  /// Turns the pairs (i, i + f) of every query and key head of `qkv`, in place.
  virtual void rotate(const Tensor& qkv, const AttentionShape& shape, const Tensor& table) = 0;
  /// Stores the keys and values of `qkv`, then lets each query attend to its sequence's positions
  /// up to its own, with scores multiplied by `scale`. Returns [tokens, query width].
  virtual Tensor attention(const Tensor& qkv, KvCache& cache, const BatchLayout& layout,
                           float scale) = 0;

  // The head. A back end may override the fused forms, to avoid making all the logits.

  /// One id for each row of `logits`, which it may overwrite.
  virtual Tensor sample(const Tensor& logits, std::span<const Draw> draws) = 0;
  /// Writes -log softmax(row)[target] to `losses` [n, 1], for `targets` [n, 1].
  virtual void cross_entropy(const Tensor& logits, const Tensor& targets, const Tensor& losses) = 0;
  virtual Tensor select_tokens(const Tensor& hidden, const Weights& head,
                               std::span<const Draw> draws);
  virtual Tensor token_losses(const Tensor& hidden, const Weights& head, const Tensor& targets);

  // Conveniences.

  Tensor upload(std::span<const float> values, std::int64_t rows = 1);
  /// As a column.
  Tensor upload(std::span<const std::int32_t> values);

  template <class T>
  std::vector<T> download(const Tensor& tensor) {
    std::vector<T> values(tensor.bytes() / sizeof(T));
    read(tensor, values.data());
    return values;
  }
};

/// The number of columns that `Backend::linear` returns. Checks that the arguments fit together.
std::int64_t linear_width(const Tensor& x, std::span<const Weights> group,
                          const LinearOptions& options);

}  // namespace kbit
