// The kernel interface: everything that a device must be able to do.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "backend/activation.h"
#include "backend/attention.h"
#include "backend/matrix.h"
#include "backend/profile.h"
#include "backend/sampling.h"
#include "backend/tensor.h"
#include "kbit/doctor.h"
#include "quant/four_bit.h"
#include "quant/int8.h"

namespace kbit {

struct OptimizerStep;

/// y = weight * x / sqrt(mean(x²) + epsilon), for each row. With a bias it is a layer norm: x first
/// loses its mean, and the bias is added last.
struct Norm {
  /// [1, cols]
  Tensor weight;
  float epsilon = 0;
  Tensor bias;
};

/// y = gain * (x · matrixᵀ) + bias.
struct Weights {
  std::shared_ptr<const Matrix> matrix;
  /// Each [1, matrix->rows()], or absent.
  Tensor bias;
  Tensor gain;
};

/// The steps around a group of products, which a back end may fuse with them.
struct LinearOptions {
  /// Applied to the input first.
  const Norm* norm = nullptr;
  Activation activation = Activation::none;
  /// If set, the group is a gate and an up projection, and the result `activation(gate) * up`.
  bool gated = false;
  /// Unless 0, the result is squeezed to `softcap * tanh(y / softcap)`.
  float softcap = 0;
  /// Added last, if present.
  Tensor residual;

  /// Whether there is an activation, a gate or a softcap.
  bool activates() const { return activation != Activation::none || gated || softcap != 0; }
};

/// Adds scale * dropout(x) · aᵀ · bᵀ to a group's products, from `column` on.
struct LoraFactors {
  Tensor a;
  Tensor b;
  float scale = 1;
  float dropout = 0;
  std::uint64_t dropout_key = 0;
  std::int64_t column = 0;
  /// The backward step adds to those that are present.
  Tensor a_gradient;
  Tensor b_gradient;
};

/// A frozen adapter's factors for one matrix, in the layout of the back end that packed them.
struct PackedLora {
  Tensor a;
  Tensor b;
  int rank = 0;
  float scale = 1;
};

/// Adds scale * x · aᵀ · bᵀ to some rows of the product with one member of a group.
struct LoraSegment {
  const PackedLora* factors;
  int part;
  std::int64_t first_row;
  std::int64_t rows;
};

/// The backward step of Backend::lora_linear, but for its residual. `dx` may be absent.
using LinearBackward = std::function<void(const Tensor& dy, const Tensor& dx, Into into)>;

/// The output projection, with the softcap on its logits.
struct LmHead {
  Weights weights;
  float softcap = 0;
};

/// The experts that each token uses, in order of falling share. Both are [tokens, top_k].
struct Routing {
  Tensor experts;
  Tensor weights;
};

struct DeviceInfo {
  std::string device;
  /// Empty if the device has no choice of instruction set.
  std::string isa;
  int threads = 1;
  /// If so, its budget is not the host's, and what it borrows is copied there.
  bool has_own_memory = false;
};

/// A device and its kernels. Calls take effect in order, and come from one thread at a time.
/// Activations are float32, and ids int32. On a CPU, no row of a result depends on the other rows
/// of the batch, to the last bit.
class Backend {
 public:
  virtual ~Backend() = default;
  virtual DeviceInfo info() const = 0;
  /// Measures how fast the device reads its memory, in bytes a second.
  virtual double measure_bandwidth() = 0;
  /// Measures how many multiplications and additions a second its fastest products could make, if
  /// they needed no memory. 0 if it cannot tell.
  virtual double measure_dot_rate() { return 0; }
  /// Times its operations into `profile`, until that is null again.
  virtual void set_profile(Profile* /*profile*/) {}
  /// Returns when all earlier calls have taken effect. `read` does that too.
  virtual void wait() {}
  /// Says that the calls from here to the next `read` are likely to come again.
  virtual void begin_step() {}

  // Memory.

  /// What a plan may spend, at most `max_memory` unless that is 0.
  virtual Choice<std::uint64_t> memory_budget(std::uint64_t max_memory) const;
  /// What a product with such a matrix takes while it runs, beyond what grows with the tokens.
  virtual std::uint64_t scratch_bytes(const MatrixFormat& /*format*/) const { return 0; }
  /// Figures to quote if memory runs out after all.
  virtual void note_plan(std::string_view /*figures*/) {}

  /// An uninitialized tensor for an intermediate result. Its memory is reused, never returned.
  virtual Tensor temporary(DType dtype, std::int64_t rows, std::int64_t cols) = 0;
  /// An uninitialized tensor that is meant to last.
  virtual Tensor allocate(DType dtype, std::int64_t rows, std::int64_t cols) = 0;
  /// A row of bytes that the device moves to the host when it needs the room. Absent if it cannot.
  virtual Tensor allocate_paged(std::int64_t /*bytes*/) { return {}; }
  /// A read-only table that may stay where it is, kept alive by `owner`, for `gather_rows`.
  virtual Tensor borrow(const HostMatrix& table, std::shared_ptr<const void> owner) = 0;
  virtual void write(const Tensor& target, const void* source) = 0;
  virtual void read(const Tensor& source, void* target) = 0;
  /// Fills it with zeros.
  virtual void clear(const Tensor& target) = 0;

  // Optimizers.

  virtual double sum_of_squares(const Tensor& x) = 0;
  virtual double total_of_squares(std::span<const Tensor> tensors);
  /// Moves the parameters that have a row in `state`, the first row being for block `first_block`,
  /// and clears their gradients. See backend/optimizer.h.
  virtual void optimize(const Tensor& parameter, const Tensor& gradient, std::int64_t first_block,
                        const Tensor& state, const OptimizerStep& step) = 0;

  // Loading.

  /// Fills `matrix`, whose storage and block size are set, with bitsandbytes' codes and scales.
  virtual void quantize(WeightSource& source, quant::FourBitMatrix& matrix) = 0;
  virtual void quantize(WeightSource& source, quant::Int8Matrix& matrix) = 0;
  virtual std::shared_ptr<const Matrix> pack(const MatrixFormat& format, WeightSource& source) = 0;
  /// These two take `format.rows` rows of `source`, from `first_row` on.
  virtual std::shared_ptr<const Matrix> pack(const MatrixFormat& format,
                                             const quant::FourBitMatrix& source,
                                             std::int64_t first_row) = 0;
  virtual std::shared_ptr<const Matrix> pack(const MatrixFormat& format,
                                             const quant::Int8Matrix& source,
                                             std::int64_t first_row) = 0;
  virtual std::uint64_t packed_bytes(const MatrixFormat& format) const = 0;

  virtual std::unique_ptr<KvCache> make_kv_cache(const AttentionShape& shape, Compute compute,
                                                 int blocks) = 0;
  virtual std::uint64_t kv_block_bytes(const AttentionShape& shape, Compute compute) const = 0;
  /// The same for a cache that holds each head of each token as int8 values and a scale. A back end
  /// without one throws an Error.
  virtual std::unique_ptr<KvCache> make_int8_kv_cache(const AttentionShape& shape, int blocks);
  virtual std::uint64_t int8_kv_block_bytes(const AttentionShape& shape) const;

  /// Gives back the memory that is kept for temporaries and holds none.
  virtual void release_unused_memory() {}

  // The forward pass.

  /// The rows of `table` that `indices` [n, 1] names, as float32.
  virtual Tensor gather_rows(const Tensor& table, const Tensor& indices) = 0;
  /// x * factor + other, which may be absent, or one row for all.
  virtual Tensor scale_add(const Tensor& x, float factor, const Tensor& other) = 0;
  virtual Tensor normalize(const Tensor& x, const Norm& norm) = 0;
  /// The products of `x` with each member of `group`, side by side.
  virtual Tensor linear(const Tensor& x, std::span<const Weights> group,
                        const LinearOptions& options) = 0;

  // Attention.

  /// Normalizes each query and key head of `qkv` by itself, in place.
  virtual void qk_norm(const Tensor& qkv, const AttentionShape& shape, const Norm& queries,
                       const Norm& keys) = 0;
  /// For f frequencies: [tokens, 2f], the cosines and then the sines.
  virtual Tensor rope_table(const BatchLayout& layout, const Rope& rope) = 0;
  /// Turns f pairs of values in every query and key head of `qkv`, in place.
  virtual void apply_rope(const Tensor& qkv, const AttentionShape& shape, const Tensor& table,
                          RopeStyle style, RopeDirection direction) = 0;
  /// Stores the keys and values of `qkv`, then lets each query attend to its sequence's positions
  /// up to its own. Returns [tokens, query width].
  virtual Tensor attention(const Tensor& qkv, KvCache& cache, const BatchLayout& layout,
                           const AttentionParams& params) = 0;

  // Experts.

  /// Keeps the `top_k` largest weights of each row's softmax, the lower index on a tie. With
  /// `renormalize`, they are made to add up to 1.
  virtual Routing moe_route(const Tensor& logits, int top_k, bool renormalize) = 0;
  /// As `linear`, with one row for each entry of `choices`, computed by the group of that number.
  /// The groups have the same sizes. `x` has a row for each entry, or for each row, of `choices`.
  virtual Tensor grouped_linear(const Tensor& x, const Tensor& choices,
                                std::span<const std::vector<Weights>> groups,
                                const LinearOptions& options) = 0;
  /// Adds up each token's rows of `y`, one for each of its `weights` and weighted by it, and then
  /// its `residual`, which may be absent.
  virtual Tensor moe_combine(const Tensor& y, const Tensor& weights, const Tensor& residual) = 0;

  // Adapters, and the steps of `linear` by themselves.

  /// Whether the next kernel takes this group, with terms of up to this rank. Otherwise
  /// `multi_lora_linear` does, if the adapter is packed, or `ops` makes it of the kernels after
  /// that.
  virtual bool fuses_lora(std::span<const Weights> /*group*/, std::int64_t /*rank*/,
                          bool /*is_packed*/) const {
    return false;
  }
  /// As `linear`, with at most one term for each member. Sets `backward`, unless that is null.
  virtual Tensor lora_linear(const Tensor& x, std::span<const Weights> group,
                             std::span<const LoraFactors> terms, const LinearOptions& options,
                             LinearBackward* backward);
  /// `a` is [rank, inputs] and `b` is [outputs, rank].
  virtual PackedLora pack_lora(const Tensor& a, const Tensor& b, float scale);
  /// As `linear`, where different rows have different adapters. A member with an update has no
  /// gain.
  virtual Tensor multi_lora_linear(const Tensor& x, std::span<const Weights> group,
                                   std::span<const LoraSegment> updates,
                                   const LinearOptions& options);
  virtual void copy(const View& from, const View& to, Into into) = 0;
  /// factor * a · b, in float32 whatever the compute type. `c` is not transposed.
  virtual void matmul(const View& a, const View& b, float factor, const View& c, Into into) = 0;
  /// Element by element. `other` may be one row for all.
  virtual Tensor multiply(const Tensor& x, const Tensor& other) = 0;
  /// Applies the activation, the gate and the softcap of `options` to a group's products.
  virtual Tensor activate(const Tensor& y, const LinearOptions& options) = 0;
  /// Zeroes that share of the values, chosen by `key` and their place, and scales up the others.
  virtual Tensor dropout(const Tensor& x, float share, std::uint64_t key) = 0;
  /// [1, rows]: the squared length of each row.
  virtual Tensor squared_row_norms(const Matrix& matrix) = 0;

  // The backward pass. Each takes the gradient `dy` of a result, and gives that of the input.

  /// A copy in bfloat16 or float16 that only `expand` and `attention_backward` can read.
  virtual Tensor compress(const Tensor& x, DType dtype) = 0;
  virtual Tensor expand(const Tensor& compressed) = 0;
  /// Adds each row of `dy` to the row of `table` that its index names.
  virtual void scatter_add_rows(const Tensor& dy, const Tensor& indices, const Tensor& table) = 0;
  virtual Tensor normalize_backward(const Tensor& x, const Norm& norm, const Tensor& dy) = 0;
  /// For `linear` without options.
  virtual void linear_backward(const Tensor& dy, std::span<const Weights> group, const Tensor& dx,
                               Into into) = 0;
  virtual Tensor activate_backward(const Tensor& y, const LinearOptions& options,
                                   const Tensor& dy) = 0;
  /// In place. `qkv` is as it was before.
  virtual void qk_norm_backward(const Tensor& qkv, const AttentionShape& shape, const Norm& queries,
                                const Norm& keys, const Tensor& dy) = 0;
  /// The batch must hold its sequences whole. A compressed `qkv` allows 16-bit arithmetic.
  virtual Tensor attention_backward(const Tensor& qkv, const AttentionShape& shape,
                                    const BatchLayout& layout, const AttentionParams& params,
                                    const Tensor& dy) = 0;
  virtual Tensor moe_route_backward(const Tensor& logits, const Routing& routing, bool renormalize,
                                    const Tensor& dy) = 0;
  /// The gradients of `y` and of `weights`.
  virtual std::pair<Tensor, Tensor> moe_combine_backward(const Tensor& y, const Tensor& weights,
                                                         const Tensor& dy) = 0;

  // The head. A back end may override the fused forms, to avoid making all the logits.

  /// One id for each row of `logits`, which it may overwrite.
  virtual Tensor sample(const Tensor& logits, std::span<const SampleRequest> requests) = 0;
  /// A row of `losses` [n, 2] gets -log softmax(row)[target], then 1 or 0 for whether the target is
  /// first. Unless `weight` is 0, `logits` become the gradient of `weight` times the losses' sum.
  virtual void cross_entropy(const Tensor& logits, const Tensor& targets, const Tensor& losses,
                             float weight) = 0;
  /// Whether it has its own form of the next kernel for this head, which holds at most 2 bytes a
  /// logit.
  virtual bool fuses_loss(const LmHead& /*head*/) const { return false; }
  /// `logits`, `cross_entropy` and the backward product into `d_hidden`, for a head without a
  /// softcap.
  virtual void head_loss(const Tensor& hidden, const LmHead& head, const Tensor& targets,
                         const Tensor& losses, float weight, const Tensor& d_hidden);
  Tensor logits(const Tensor& hidden, const LmHead& head);
  virtual Tensor select_tokens(const Tensor& hidden, const LmHead& head,
                               std::span<const SampleRequest> requests);
  /// How much of the head `select_tokens` can leave unread, for so many greedy requests.
  virtual std::uint64_t pruned_bytes(const LmHead& /*head*/, std::int64_t /*requests*/) const {
    return 0;
  }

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

/// A copy that is meant to last.
Tensor transposed_copy(const Tensor& x);

/// The number of columns that `Backend::linear` returns. Checks that the arguments fit together.
std::int64_t linear_width(const Tensor& x, std::span<const Weights> group,
                          const LinearOptions& options);

}  // namespace kbit
