// A group of products with its norm and epilogue, divided among threads.
#include <array>
#include <optional>

#include "backend/cpu/cpu_backend.h"
#include "base/error.h"

namespace kbit::cpu {
namespace {

const CpuMatrix& matrix_of(const Weights& weights) {
  return static_cast<const CpuMatrix&>(*weights.matrix);
}

/// The input of a group, normalized and in the form that one kind of arithmetic reads.
class PreparedInput {
 public:
  PreparedInput(Machine& machine, const Tensor& x, const RmsNorm* norm, const InputForm& form) {
    using Kind = InputForm::Kind;
    const bool integers = form.kind == Kind::blocks || form.kind == Kind::llm_int8;
    Backend& backend = x.backend();
    const Kernels& kernels = machine.kernels;
    const std::int64_t cols = x.cols();
    const std::int64_t blocks = divide_up(cols, kBlock);
    const std::int64_t width = std::min<std::int64_t>(x.rows(), kernels.tile_tokens);
    const std::int64_t entry = integers ? std::int64_t{sizeof(QuantizedBlock)}
                                        : kBlock * (form.kind == Kind::pairs ? 2L : 4L);
    const std::int64_t most_outliers = form.kind == Kind::blocks ? cols / kOutlierRatio + 1 : cols;
    data_ = {backend, round_up(x.rows(), width) * blocks * entry};
    if (integers) {
      tokens_ = {backend, x.rows()};
      outliers_ = {backend, x.rows() * most_outliers};
    }
    activations_ = {form, data_.at(), static_cast<int>(width), static_cast<int>(blocks),
                    tokens_.at()};

    const Scratch<float> rows(backend, machine.pool.size() * blocks * kBlock);
    machine.for_each(divide_up(x.rows(), width), width * cols, [&](std::int64_t tile, int thread) {
      float* row = rows.at(thread * blocks * kBlock);
      std::fill(row + cols, row + blocks * kBlock, 0.0F);
      for (std::int64_t t = tile * width; t < std::min(x.rows(), (tile + 1) * width); ++t) {
        if (norm != nullptr) {
          kernels.rms_norm(x.data<float>(t), norm->weight.data<float>(), norm->epsilon, cols, row);
        } else {
          std::copy_n(x.data<float>(t), cols, row);
        }
        if (integers) tokens_[t].outliers = outliers_.at(t * most_outliers);
        kernels.prepare(row, cols, activations_, t);
      }
    });
  }

  const Activations* get() const { return &activations_; }

 private:
  Scratch<std::byte> data_;
  Scratch<QuantizedToken> tokens_;
  Scratch<Outlier> outliers_;
  Activations activations_{};
};

/// The size of a task: some strips of one matrix, for some tokens.
struct TaskShape {
  std::int64_t tokens;
  std::int64_t strips;
};

TaskShape task_shape(const Machine& machine, std::int64_t tokens, std::int64_t strips,
                     std::int64_t cols) {
  const Kernels& kernels = machine.kernels;
  const std::int64_t threads = machine.pool.size();
  if (tokens <= kernels.streaming_tokens) {
    // Long runs keep the prefetchers going; more than one a thread lets the faster ones help.
    constexpr std::int64_t kRunWeights = 1 << 21;
    const std::int64_t runs = divide_up(strips * kernels.strip_rows * cols, kRunWeights * threads);
    return {tokens, divide_up(strips, runs * threads)};
  }
  // A task's share of the activations should stay in the second-level cache.
  constexpr std::int64_t kMostTokens = 192;
  constexpr std::int64_t kMostRows = 128;
  const std::int64_t groups = divide_up(tokens, kMostTokens);
  return {
      round_up(divide_up(tokens, groups), kernels.tile_tokens),
      std::clamp<std::int64_t>(strips * groups / (6 * threads), 1, kMostRows / kernels.strip_rows)};
}

}  // namespace

Tensor CpuBackend::linear(const Tensor& x, std::span<const Weights> group,
                          const LinearOptions& options) {
  const Kernels& kernels = machine_.kernels;
  Tensor y = temporary(DType::float32, x.rows(), linear_width(x, group, options));
  if (x.rows() == 0) return y;

  // Members of a group nearly always want the same form of input.
  std::array<std::optional<PreparedInput>, 3> inputs;
  const auto input_for = [&](const Weights& weights) {
    const InputForm& form = matrix_of(weights).input;
    for (std::optional<PreparedInput>& input : inputs) {
      if (!input) input.emplace(machine_, x, options.norm, form);
      if (input->get()->form == form) return input->get();
    }
    fail_check("a group has at most three forms of input", __FILE__, __LINE__);
  };
  for (const Weights& weights : group) input_for(weights);

  // The matrices whose rows are columns of the result. Their strips are numbered through.
  const bool gated = options.gated_by != Activation::none;
  const std::span<const Weights> outputs = gated ? group.last(1) : group;
  const std::int64_t strip_rows = kernels.strip_rows;
  std::int64_t strips = 0;
  for (const Weights& weights : outputs) strips += divide_up(weights.matrix->rows(), strip_rows);

  const TaskShape shape = task_shape(machine_, x.rows(), strips, x.cols());
  const std::int64_t tile_floats = shape.tokens * shape.strips * strip_rows;
  const Scratch<float> tiles(*this, machine_.pool.size() * 2 * tile_floats);

  // `part.matrix` and `part.input` are filled in here. `column` is where `weights` starts in `y`.
  const auto compute = [&](const Weights& weights, Product part, std::int64_t column) {
    const auto multiply = [&](const Weights& factor, float* out) {
      Product product = part;
      product.matrix = &matrix_of(factor).packed;
      product.input = input_for(factor);
      product.out = out;
      const bool pairs = product.input->form.kind == InputForm::Kind::pairs;
      (pairs ? kernels.multiply_pairs : kernels.multiply)(product);
    };
    if (gated) multiply(group[0], part.out + tile_floats);
    multiply(weights, part.out);

    const std::int64_t first = part.first_strip * strip_rows;
    const std::int64_t stride = part.strips * strip_rows;
    const auto at = [](const Tensor& tensor, std::int64_t row, std::int64_t col) {
      return tensor ? tensor.data<float>(row) + col : nullptr;
    };
    for (std::int64_t t = 0; t < part.tokens; ++t) {
      kernels.finish({.y = part.out + t * stride,
                      .bias = at(weights.bias, 0, first),
                      .gate = gated ? part.out + tile_floats + t * stride : nullptr,
                      .gate_bias = at(group[0].bias, 0, gated ? first : 0),
                      .residual = at(options.residual, part.first_token + t, column + first),
                      .out = at(y, part.first_token + t, column + first),
                      .count = std::min(stride, weights.matrix->rows() - first)});
    }
  };

  const std::int64_t runs = divide_up(strips, shape.strips);
  machine_.pool.run(divide_up(x.rows(), shape.tokens) * runs, [&](std::int64_t task, int thread) {
    const std::int64_t first_token = task / runs * shape.tokens;
    std::int64_t begin = task % runs * shape.strips;
    std::int64_t column = 0;
    for (const Weights& weights : outputs) {
      const std::int64_t own = divide_up(weights.matrix->rows(), strip_rows);
      const std::int64_t first = std::max<std::int64_t>(begin, 0);
      const std::int64_t count = std::min(begin + shape.strips, own) - first;
      if (count > 0) {
        compute(weights,
                {.first_strip = first,
                 .strips = static_cast<int>(count),
                 .first_token = first_token,
                 .tokens = static_cast<int>(std::min(shape.tokens, x.rows() - first_token)),
                 .out = tiles.at(thread * 2 * tile_floats)},
                column);
      }
      begin -= own;
      column += weights.matrix->rows();
    }
  });
  return y;
}

}  // namespace kbit::cpu
