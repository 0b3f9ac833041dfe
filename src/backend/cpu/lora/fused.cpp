#include "backend/cpu/lora/fused.h"

#include "backend/cpu/gemm_operands.h"
#include "backend/cpu/matmul.h"

namespace kbit::cpu {
namespace {

class FusedLoraForward : public FusedLora, TileUpdates {
 public:
  FusedLoraForward(CpuBackend& cpu, std::span<const Weights> weights,
                   std::span<const LoraFactors> factors, const LinearOptions& options,
                   std::int64_t rows)
      : FusedLora{.group = {weights.begin(), weights.end()},
                  .norm = options.norm != nullptr ? *options.norm : Norm(),
                  .epilogue = {.activation = options.activation,
                               .gated = options.gated,
                               .softcap = options.softcap},
                  .tokens = rows,
                  .inputs = weights[0].matrix->cols()},
        cpu_(cpu),
        machine_(cpu.machine()),
        kernels_(machine_.kernels),
        operands_(kernels_, true),
        input_step_(padded_stride(round_up(inputs, kBlock))) {
    for (const LoraFactors& term : factors)
      terms.push_back({term, cpu.temporary(DType::float32, tokens, term.a.rows())});
    std::int64_t column = 0;
    for (const Weights& member : group) {
      const auto term = std::ranges::find_if(factors, [&](const LoraFactors& t) {
        return column >= t.column && column < t.column + t.b.rows();
      });
      members.push_back(
          {member.matrix->rows(), column, places_, static_cast<size_t>(term - factors.begin())});
      column += member.matrix->rows();
      places_ += round_up(member.matrix->rows(), kBlock);
    }
  }

  Tensor run(const Tensor& x, const Tensor& residual, bool saves) {
    if (saves) saved_x = cpu_.temporary(kSavedType, tokens, saved_step(inputs));
    if (saves && epilogue.activates())
      saved_y = cpu_.temporary(kSavedType, tokens, saved_step(places_));
    if (norm.weight) norm_stats = {cpu_, tokens};
    const PreparedInput input(kernels_, cpu_, Slots::in_order(tokens, kernels_), inputs,
                              on_cpu(*group[0].matrix).input);
    read_input(x, input);
    LinearOptions options = epilogue;
    options.residual = residual;
    return matmul_group(machine_, x, group, options, this, &input);
  }

 private:
  /// A row stride of whole blocks and a cache line, so that rows fall into different cache sets.
  static std::int64_t saved_step(std::int64_t values) { return round_up(values, kBlock) + 32; }

  /// A term's matrices in the layouts that its GEMMs read.
  struct Prepared {
    Tensor a_transposed;
    /// What `Kernels::arrange` made of `a_transposed`, in `narrow`.
    const float* arranged;
    Tensor narrow;
    Tensor b_transposed;
    Int16Operand b;
    Int16Operand middle;
  };

  void prepare_terms() {
    for (const Term& term : terms) {
      const Tensor b = cpu_.temporary(DType::float32, term.rank(), term.b.rows());
      prepared_.push_back({.a_transposed = cpu_.temporary(DType::float32, inputs, term.rank()),
                           .narrow = cpu_.temporary(DType::float32, inputs, kNarrowColumns),
                           .b_transposed = b,
                           .b = operands_.room_for_right(b),
                           .middle = operands_.room_for_left(term.middle)});
    }
    const auto transpose = [&](const Tensor& from, const Tensor& to) {
      kernels_.transpose_floats({from.data<float>(), from.cols()}, from.rows(), from.cols(),
                                to.data<float>(), to.cols());
    };
    machine_.pool.run(2 * std::ssize(terms), [&](std::int64_t task, int) {
      const Term& term = terms[task / 2];
      Prepared& own = prepared_[task / 2];
      if (task % 2 == 0) {
        transpose(term.a, own.a_transposed);
        own.arranged = kernels_.arrange({own.a_transposed.data<float>(), term.rank()}, inputs,
                                        term.rank(), own.narrow.data<float>());
      } else {
        transpose(term.b, own.b_transposed);
        operands_.right(own.b);
      }
    });
  }

  void read_input(const Tensor& x, const PreparedInput& input) {
    const auto zone = machine_.zone("inputs and adapters");
    prepare_terms();
    const std::int64_t length = std::min(kBandUnit, tokens);
    const std::int64_t size = length * input_step_;
    const Scratch<float> room(cpu_, 2 * size * machine_.pool.size());
    machine_.pool.run(divide_up(tokens, length), [&](std::int64_t task, int thread) {
      float* band = room.at(2 * size * thread);
      const std::int64_t first = task * length;
      const std::int64_t count = std::min(length, tokens - first);
      PrefetchQueue prefetches;
      input.prefetch_into(first, count, prefetches);
      // This thread's next task is most likely the next band.
      prefetches.add(x.data<float>(first + count),
                     std::min(length, tokens - first - count) * inputs * sizeof(float));
      for (std::int64_t t = 0; norm.weight && t < count; ++t)
        take_row(x, first + t, band + t * input_step_);
      // Without a norm the adapters read `x` itself, and only one row at a time is copied.
      const Strided rows =
          norm.weight ? Strided{band, input_step_} : Strided{x.data<float>(first), inputs};
      for (size_t i = 0; i < terms.size(); ++i)
        project(i, rows, first, count, band + size, prefetches);
      for (std::int64_t t = 0; t < count; ++t) {
        float* row = norm.weight ? band + t * input_step_ : band;
        prefetches.issue(4);
        if (!norm.weight) take_row(x, first + t, row);
        prefetches.issue(4);
        input.put(row, first + t);
      }
    });
  }

  /// Makes a band's rows of a term's `middle`. `spare` has room for a band.
  void project(size_t index, Strided rows, std::int64_t first, std::int64_t count, float* spare,
               PrefetchQueue& prefetches) const {
    const Term& term = terms[index];
    const Prepared& own = prepared_[index];
    const std::int64_t rank = term.rank();
    if (term.dropout != 0) {
      for (std::int64_t t = 0; t < count; ++t) {
        drop_out({rows.data + t * rows.row_step, static_cast<size_t>(inputs)}, term.dropout,
                 term.dropout_key, first + t, 0, spare + t * input_step_);
      }
      rows = {spare, input_step_};
    }
    float* middle = term.middle.data<float>(first);
    kernels_.float_gemm({.a = rows,
                         .b = {own.a_transposed.data<float>(), rank},
                         .c = middle,
                         .c_row_step = rank,
                         .rows = count,
                         .cols = rank,
                         .depth = inputs,
                         .arranged = own.arranged,
                         .prefetches = &prefetches});
    kernels_.scale_add(middle, term.scale, nullptr, count * rank, middle);
    operands_.left(operands_.rows_of(own.middle, first, count));
  }

  void take_row(const Tensor& x, std::int64_t token, float* row) const {
    const std::int64_t padded = round_up(inputs, kBlock);
    const float* source = x.data<float>(token);
    if (!norm.weight || padded != inputs) {
      std::fill(std::copy_n(source, inputs, row), row + padded, 0.0F);
      source = row;
    }
    if (saved_x) kernels_.compress(source, padded, kSavedType, saved_at(saved_x, token));
    if (norm.weight) norm_stats[token] = kernels_.normalize(source, row_norm(norm), row);
  }

  /// Adds middle · Bᵀ to a tile of the base matmul, and saves the sum for the backward pass.
  void apply(int part, const MatmulArgs& args) const override {
    const Member& member = members[part];
    const std::int64_t width = std::int64_t{args.panels} * kernels_.panel_rows;
    const std::int64_t first = args.first_panel * kernels_.panel_rows;
    if (member.term < terms.size()) {
      const Term& term = terms[member.term];
      const Prepared& own = prepared_[member.term];
      operands_.multiply_part(own.middle, args.first_token, own.b,
                              member.column - term.column + first,
                              {.c = args.out,
                               .c_row_step = width,
                               .rows = args.tokens,
                               .cols = std::min(width, member.rows - first),
                               .adds = true});
    }
    for (std::int64_t t = 0; saved_y && t < args.tokens; ++t) {
      kernels_.compress(args.out + t * width, width, kSavedType,
                        saved_at(saved_y, args.first_token + t, member.place + first));
    }
  }

  CpuBackend& cpu_;
  Machine& machine_;
  const Kernels& kernels_;
  GemmOperands operands_;
  /// The row stride of a band.
  std::int64_t input_step_;
  std::int64_t places_ = 0;
  std::vector<Prepared> prepared_;
};

}  // namespace

bool CpuBackend::fuses_lora(std::span<const Weights> group, std::int64_t rank,
                            bool is_packed) const {
  // Higher ranks keep the cores busy unfused, and their sums would evict a band from the cache.
  constexpr std::int64_t kMaxRank = 64;
  return !is_packed && rank <= kMaxRank && std::ranges::all_of(group, [&](const Weights& weights) {
    const CpuMatrix& matrix = on_cpu(*weights.matrix);
    return !weights.gain && matrix.format().is_quantized() &&
           matrix.format().compute == Compute::fast && has_integers(matrix.packed.layout) &&
           !matrix.column_order && matrix.input == on_cpu(*group[0].matrix).input;
  });
}

Tensor CpuBackend::lora_linear(const Tensor& x, std::span<const Weights> group,
                               std::span<const LoraFactors> terms, const LinearOptions& options,
                               LinearBackward* backward) {
  if (x.rows() == 0) {
    if (backward != nullptr) *backward = [](const Tensor&, const Tensor&, Into) {};
    return temporary(DType::float32, 0, linear_width(x, group, options));
  }
  FusedLoraForward forward(*this, group, terms, options, x.rows());
  Tensor y = forward.run(x, options.residual, backward != nullptr);
  if (backward != nullptr) {
    const FusedLora& args = forward;
    *backward = [this, args](const Tensor& dy, const Tensor& dx, Into into) {
      fused_lora_backward(*this, args, dy, dx, into);
    };
  }
  return y;
}

}  // namespace kbit::cpu
