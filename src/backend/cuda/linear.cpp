// Chooses between GEMV and GEMM, and runs the GEMVs, which read the packed weights directly.
#include <algorithm>
#include <bit>

#include "backend/cuda/kernels/moe.h"
#include "backend/cuda/matmul.h"
#include "base/error.h"

namespace kbit::cuda {
namespace {

/// Above this batch size, it pays to dequantize weights for cuBLASLt.
constexpr std::int64_t kGemvMaxBatch = 96;
/// Float32Gemv reads the weights again for every token.
constexpr std::int64_t kFloat32GemvMaxBatch = 4;

Part part_of(const Weights& weights, int number) {
  return {on_gpu(*weights.matrix).packed, weights.bias.data<float>(), weights.gain.data<float>(),
          number};
}

std::int64_t count_units(const GemvArgs& args) {
  std::int64_t units = 0;
  for (const Part& part : std::span(args.parts, args.steps.gated ? 1 : args.part_count))
    units += units_of(part.matrix.rows, args.steps.gated);
  return units;
}

void run_float32_gemv(CudaBackend& gpu, Float32Gemv args, const Tensor& x, const Norm* norm) {
  const Tensor input = norm != nullptr ? gpu.normalize(x, *norm) : x;
  args.x = rows_of(input);
  gpu.stream().launch(args, {args.rows, count_units(args)});
}

const Part* expert_table(CudaBackend& gpu, std::span<const std::vector<Weights>> groups) {
  const GpuMatrix& first = on_gpu(*groups[0][0].matrix);
  std::vector<Part>& parts = first.expert_parts;
  const size_t size = groups[0].size();
  bool is_current = parts.size() == groups.size() * size;
  parts.resize(groups.size() * size);
  for (size_t i = 0; i < parts.size(); ++i) {
    const Part part = part_of(groups[i / size][i % size], 0);
    is_current = is_current && part.matrix.data == parts[i].matrix.data &&
                 part.bias == parts[i].bias && part.gain == parts[i].gain;
    parts[i] = part;
  }
  if (!is_current) {
    first.expert_table = gpu.allocate(DType::uint8, std::ssize(parts), sizeof(Part));
    gpu.write(first.expert_table, parts.data());
  }
  return first.expert_table.data<Part>();
}

/// Whether one variant of TensorCoreGemv, with one table, reads both matrices.
bool have_same_kernel(const PackedMatrix& a, const PackedMatrix& b) {
  return a.layout == b.layout && a.book == b.book && (a.order == nullptr) == (b.order == nullptr);
}

/// The sets of tokens that the blocks of a TensorCoreGemv take.
struct TokenSets {
  int size;
  std::int64_t count;
};

/// The input of a TensorCoreGemv. It has a norm only if the kernel stages it.
struct GemvInput : Operand {
  const Norm* norm = nullptr;
};

/// `tokens` is the most that a block takes.
GemvInput gemv_input(CudaBackend& gpu, const Tensor& x, const Norm* norm,
                     std::span<const Weights> group, int tokens) {
  const MatrixFormat& format = group[0].matrix->format();
  const Arithmetic arithmetic = forward_arithmetic(format, gpu.properties());
  const auto has_order = [](const Weights& w) {
    return static_cast<bool>(on_gpu(*w.matrix).order);
  };
  // An explicit compute type asks for the norm's result to be rounded.
  const bool stages =
      x.dtype() == DType::float32 && arithmetic == Arithmetic{.type = DType::bfloat16} &&
      format.compute == Compute::fast && (norm == nullptr || !norm->bias) &&
      TensorCoreGemv::stages(tokens, narrow(x.cols())) && std::ranges::none_of(group, has_order);
  if (stages) return {{x}, norm};
  return {make_operand(gpu, x, norm, arithmetic)};
}

/// The units of a block that end a launch soonest. Blocks run in rounds of one for each SM.
int units_per_block(std::int64_t units, std::int64_t sets, const Properties& device) {
  // A block's start and end take about as long as one unit.
  const auto time = [&](int size) {
    return divide_up(sets * divide_up(units, size), device.processors) * (size + 1);
  };
  int best = 1;
  for (int size = 2; size <= TensorCoreGemv::kMaxBlockUnits; size *= 2) {
    if (time(size) <= time(best)) best = size;
  }
  return best;
}

void launch_gemv(CudaBackend& gpu, TensorCoreGemv args, const GemvInput& x, const TokenSets& sets) {
  args.x = rows_of(x.values);
  args.token_scales = x.token_scales.data<float>();
  if (x.norm != nullptr) {
    args.norm_weight = x.norm->weight.data<float>();
    args.epsilon = x.norm->epsilon;
  }
  Operand permuted;
  if (args.parts[0].matrix.order != nullptr) {
    permuted.values = gpu.temporary(x.values.dtype(), args.rows, x.values.cols());
    if (x.token_scales) permuted.token_scales = gpu.temporary(DType::float32, args.rows, 1);
    gpu.stream().launch(
        PermuteInputs{rows_of(permuted.values), permuted.token_scales.data<float>(), args},
        vec8s_for(args.rows, x.values.cols()));
    args.x = rows_of(permuted.values);
    args.token_scales = permuted.token_scales.data<float>();
    args.rows_per_input = 1;
  }
  args.units = narrow(count_units(args));
  args.block_units = units_per_block(args.units, sets.count, gpu.properties());
  const Layout layout = args.parts[0].matrix.layout;
  // The prefetched weights must fit the L2 cache beside those of the kernels that still run.
  constexpr std::int64_t kPrefetchBytes = 12 << 20;
  const std::int64_t panels = 2 * args.units * (args.expert_rows != nullptr ? sets.count : 1);
  args.prefetch_tiles = narrow(kPrefetchBytes / (panels * tile_bytes(layout)));
  const DType half = x.values.dtype() == DType::float16 ? DType::float16 : DType::bfloat16;
  gpu.stream().launch(args, {sets.count, divide_up(args.units, args.block_units)},
                      TensorCoreGemv::variant(layout, half, sets.size));
}

/// Runs TensorCoreGemv once for each run of parts that have the same kernel and column order.
/// `all_parts` holds the parts of `args`, or those of every expert.
void run_in_launches(CudaBackend& gpu, const GemvArgs& args, std::span<const Part> all_parts,
                     const GemvInput& x, const TokenSets& sets) {
  const auto joins_previous = [&](int part) {
    for (size_t i = part; i < all_parts.size(); i += args.part_count) {
      const PackedMatrix& own = all_parts[i].matrix;
      const PackedMatrix& previous = all_parts[i - 1].matrix;
      if (!have_same_kernel(own, previous) || own.order != previous.order) return false;
    }
    return true;
  };
  TensorCoreGemv run{args};
  const int width = args.parts[0].matrix.rows;
  Tensor gate_and_up;
  if (args.steps.gated && !joins_previous(1)) {
    gate_and_up = gpu.temporary(DType::float32, args.rows, 2 * width);
    run.y = rows_of(gate_and_up);
    run.steps = {};
  }
  for (int first = 0; first < args.part_count; first += run.part_count) {
    int outputs = 0;
    run.part_count = 0;
    for (int i = first; i < args.part_count && (i == first || joins_previous(i)); ++i) {
      run.parts[run.part_count++] = args.parts[i];
      outputs += args.parts[i].matrix.rows;
    }
    if (args.expert_parts != nullptr) run.expert_parts = args.expert_parts + first;
    launch_gemv(gpu, run, x, sets);
    run.y = run.y.from(0, outputs);
    if (run.steps.residual) run.steps.residual = run.steps.residual.from(0, outputs);
  }
  if (!gate_and_up) return;
  gpu.stream().launch(Activate{rows_of(gate_and_up), args.y, args.rows, width, args.steps},
                      vec8s_for(args.rows, width));
}

/// Whether TensorCoreGemv can take `weights`, with the same operand as `first`.
bool suits_tensor_cores(const Weights& weights, const Weights& first, const Properties& device) {
  const MatrixFormat& format = weights.matrix->format();
  const Layout layout = on_gpu(*weights.matrix).packed.layout;
  const bool is_dense = layout == Layout::dense;
  const Arithmetic arithmetic = forward_arithmetic(format, device);
  // An explicit compute type asks for each exact weight to be rounded. The kernel scales a block's
  // sum instead, or has float16 scales.
  return arithmetic.type != DType::float32 &&
         (is_dense || layout == Layout::int8 || format.compute == Compute::fast) &&
         arithmetic == forward_arithmetic(first.matrix->format(), device) &&
         is_dense == (on_gpu(*first.matrix).packed.layout == Layout::dense);
}

bool all_suit_tensor_cores(std::span<const Weights> group, const Properties& device) {
  return std::ranges::all_of(
      group, [&](const Weights& weights) { return suits_tensor_cores(weights, group[0], device); });
}

/// The smallest variant of TensorCoreGemv that holds the batch, or else the largest.
int set_size(std::int64_t tokens) {
  return narrow(
      std::clamp<std::uint64_t>(std::bit_ceil<std::uint64_t>(tokens), kMmaTokens, kMaxGemvTokens));
}

/// Fills in all but the input and the LoRA updates.
GemvArgs gemv_args(std::span<const Weights> group, const LinearOptions& options, const Tensor& y) {
  KBIT_CHECK(std::ssize(group) <= kMaxParts);
  GemvArgs args{.cols = narrow(group[0].matrix->cols()),
                .y = rows_of(y),
                .rows = narrow(y.rows()),
                .steps = epilogue_of(options),
                .part_count = narrow(std::ssize(group))};
  for (int i = 0; i < args.part_count; ++i) args.parts[i] = part_of(group[i], i);
  return args;
}

}  // namespace

NormSpan span_of(const Norm& norm, std::int64_t rows, int heads) {
  return {rows_of(norm.weight), rows_of(norm.bias),         norm.epsilon,
          narrow(rows),         narrow(norm.weight.cols()), heads};
}

Epilogue epilogue_of(const LinearOptions& options) {
  return {options.activation, options.gated, options.softcap, rows_of(options.residual)};
}

Operand make_operand(CudaBackend& gpu, const Tensor& x, const Norm* norm,
                     const Arithmetic& arithmetic) {
  if (arithmetic.rounding != DType::float32) {
    const Tensor rounded = make_operand(gpu, x, norm, {.type = arithmetic.rounding}).values;
    return {gpu.expand(rounded)};
  }
  const int cols = narrow(x.cols());
  const int padding = narrow(round_up(cols, kTileCols)) - cols;
  Operand operand{gpu.temporary(arithmetic.type, x.rows(), cols + padding)};
  const Rows to = rows_of(operand.values);
  if (arithmetic.is_scaled || arithmetic.is_llm_int8) {
    const Tensor input = norm != nullptr ? gpu.normalize(x, *norm) : x;
    if (arithmetic.is_scaled) operand.token_scales = gpu.temporary(DType::float32, x.rows(), 1);
    gpu.stream().launch(
        PrepareActivations{rows_of(input), to, cols, padding, arithmetic.is_llm_int8,
                           arithmetic.outlier_threshold, operand.token_scales.data<float>()},
        {x.rows()});
  } else if (norm != nullptr) {
    gpu.stream().launch(Normalize{rows_of(x), to, span_of(*norm, x.rows()), padding}, {x.rows()});
  } else {
    gpu.combine({rows_of(x), to, narrow(x.rows()), cols, padding});
  }
  return operand;
}

void add_biases(CudaBackend& gpu, const Rows& results, std::int64_t tokens,
                std::span<const Weights> group) {
  Rows part = results;
  for (const auto& [matrix, bias, gain] : group) {
    if (bias || gain) {
      gpu.combine({part, part, narrow(tokens), narrow(matrix->rows()), 0, 1, nullptr,
                   repeated(gain), repeated(bias)});
    }
    part = part.from(0, matrix->rows());
  }
}

bool suits_gemv(std::span<const Weights> group, std::int64_t tokens, const Properties& device) {
  const bool is_dense = on_gpu(*group[0].matrix).packed.layout == Layout::dense;
  if (!all_suit_tensor_cores(group, device)) return tokens <= kFloat32GemvMaxBatch;
  return tokens <= (is_dense ? kMmaTokens : kGemvMaxBatch);
}

Tensor gemv(CudaBackend& gpu, const Tensor& x, std::span<const Weights> group,
            const LinearOptions& options, const ShrunkRows& lora) {
  Tensor y = gpu.temporary(DType::float32, x.rows(), linear_width(x, group, options));
  GemvArgs args = gemv_args(group, options, y);
  args.lora = lora;
  if (all_suit_tensor_cores(group, gpu.properties())) {
    const int size = set_size(args.rows);
    run_in_launches(gpu, args, std::span(args.parts, args.part_count),
                    gemv_input(gpu, x, options.norm, group, args.rows),
                    {size, divide_up(args.rows, size)});
  } else {
    run_float32_gemv(gpu, {args}, x, options.norm);
  }
  return y;
}

Tensor CudaBackend::linear(const Tensor& x, std::span<const Weights> group,
                           const LinearOptions& options) {
  if (suits_gemv(group, x.rows(), properties())) return gemv(*this, x, group, options);

  Tensor y = temporary(DType::float32, x.rows(), linear_width(x, group, options));
  const auto has_gain = [](const Weights& w) { return static_cast<bool>(w.gain); };
  const bool has_no_epilogue = !options.activates() && std::ranges::none_of(group, has_gain);
  const Tensor results = options.gated ? temporary(DType::float32, y.rows(), 2 * y.cols()) : y;
  dequantize_and_gemm(*this, x, options.norm, group, results,
                      has_no_epilogue ? options.residual : Tensor());
  add_biases(*this, rows_of(results), x.rows(), group);
  if (!has_no_epilogue) {
    stream_->launch(Activate{rows_of(results), rows_of(y), narrow(y.rows()), narrow(y.cols()),
                             epilogue_of(options)},
                    vec8s_for(y.rows(), y.cols()));
  }
  return y;
}

Tensor CudaBackend::grouped_linear(const Tensor& x, const Tensor& choices,
                                   std::span<const std::vector<Weights>> groups,
                                   const LinearOptions& options) {
  KBIT_CHECK(!options.residual);
  const std::int64_t rows = choices.rows() * choices.cols();
  Tensor y = temporary(DType::float32, rows, linear_width(x, groups[0], options));
  if (rows == 0) return y;
  GemvArgs args = gemv_args(groups[0], options, y);
  args.expert_parts = expert_table(*this, groups);
  args.expert_stride = args.part_count;
  args.rows_per_input = narrow(rows / x.rows());
  args.choices = choices.data<std::int32_t>();
  const bool is_fast = std::ranges::all_of(groups, [&](const std::vector<Weights>& group) {
    return std::ranges::equal(group, groups[0], [&](const Weights& own, const Weights& first) {
      return suits_tensor_cores(own, groups[0][0], properties()) &&
             have_same_kernel(on_gpu(*own.matrix).packed, on_gpu(*first.matrix).packed);
    });
  });
  if (!is_fast) {
    run_float32_gemv(*this, {args}, x, options.norm);
    return y;
  }

  const std::int64_t experts = std::ssize(groups);
  const int size = set_size(divide_up(rows, experts));
  const int most_rows = std::min(narrow(choices.rows()), size);
  const Tensor sets =
      temporary(DType::uint8, std::min(rows, rows / most_rows + experts), sizeof(ExpertRows));
  stream_->launch(GroupByExpert{choices.data<std::int32_t>(), narrow(rows), narrow(experts),
                                most_rows, sets.data<ExpertRows>(), narrow(sets.rows())},
                  {});
  args.expert_rows = sets.data<ExpertRows>();
  run_in_launches(*this, args, on_gpu(*groups[0][0].matrix).expert_parts,
                  gemv_input(*this, x, options.norm, groups[0], most_rows), {size, sets.rows()});
  return y;
}

}  // namespace kbit::cuda
