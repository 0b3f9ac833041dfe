// A linear layer and its LoRA terms as one GEMM. The weights are dequantized anyway, so their
// panel gets B as extra columns and A as extra rows:
//
//       ┌ W  s·B ┐      y  = [x  | x·Aᵀ  ] · [W | s·B]ᵀ
//   P = │        │
//       └ A      ┘      dx = [dy | dy·s·B] · [W ; A]
//
// So no pass over y or dx is spent on the adapters, and activations are read in 16 bits.
#include <algorithm>

#include "backend/cuda/matmul.h"
#include "base/error.h"

namespace kbit::cuda {
namespace {

constexpr DType kHalf = DType::bfloat16;

/// Runs its jobs in one launch, so they must not depend on one another.
class CombineBatch {
 public:
  void add(const Combine& job) {
    KBIT_CHECK(count_ < CombineMany::kMaxJobs);
    many_.jobs[count_++] = job;
    blocks_ = std::max(blocks_, vec8s_for(job.rows, job.cols).x);
  }
  void run(CudaBackend& gpu) const { gpu.stream().launch(many_, {blocks_, count_}); }

 private:
  CombineMany many_;
  int count_ = 0;
  std::int64_t blocks_ = 0;
};

class LoraGemm {
 public:
  LoraGemm(CudaBackend& gpu, std::span<const Weights> group, std::span<const LoraFactors> terms,
           const LinearOptions& options, int tokens)
      : gpu_(gpu),
        group_(group.begin(), group.end()),
        norm_(options.norm != nullptr ? *options.norm : Norm()),
        epilogue_{options.activation, options.gated, options.softcap},
        tokens_(tokens),
        inputs_(narrow(group[0].matrix->cols())) {
    for (const Weights& weights : group) outputs_ += narrow(weights.matrix->rows());
    for (const LoraFactors& factors : terms) {
      terms_.push_back({factors, ranks_, narrow(factors.a.rows())});
      ranks_ += narrow(round_up(factors.a.rows(), kVecSize));
      has_dropout_ = has_dropout_ || factors.dropout != 0;
    }
    ranks_ = narrow(round_up(ranks_, kTileCols));
  }

  Tensor forward(const Tensor& x, const Tensor& residual, bool saves) {
    prepare_input(x, saves);
    const Tensor panel = make_panel();
    multiply_by_a(rows_of(panel).from(outputs_, 0));

    const bool has_no_epilogue =
        epilogue_.activation == Activation::none && !epilogue_.gated && epilogue_.softcap == 0;
    Tensor y = gpu_.temporary(DType::float32, tokens_, width());
    if (!has_no_epilogue) pre_activation_ = gpu_.temporary(kHalf, tokens_, outputs_);
    const Rows results = rows_of(has_no_epilogue ? y : pre_activation_);
    gpu_.stream().multiply({.a = rows_of(x_),
                            .b = rows_of(panel),
                            .result = results,
                            .plus = has_no_epilogue ? rows_of(residual) : Rows(),
                            .m = tokens_,
                            .n = outputs_,
                            .k = inputs_ + ranks_,
                            .b_transposed = true});
    add_biases(gpu_, results, tokens_, group_);
    if (!has_no_epilogue) {
      Activate activate{results, rows_of(y), tokens_, width(), epilogue_};
      activate.steps.residual = rows_of(residual);
      gpu_.stream().launch(activate, vec8s_for(tokens_, width()));
    }
    if (terms_.empty()) x_ = {};
    return y;
  }

  void backward(const Tensor& dy, const Tensor& dx, Into into) const {
    const Tensor gradients = gpu_.temporary(kHalf, tokens_, outputs_ + ranks_);
    const Rows d = rows_of(gradients);
    if (pre_activation_) {
      gpu_.stream().launch(
          ActivateBackward{rows_of(pre_activation_), rows_of(dy), d, tokens_, width(), epilogue_},
          vec8s_for(tokens_, width()));
    } else {
      gpu_.combine({rows_of(dy), d, tokens_, outputs_});
    }
    const Tensor panel = make_panel();
    const Rows d_middle = d.from(0, outputs_);
    gpu_.stream().multiply(
        {d, rows_of(panel).from(0, inputs_), d_middle, {}, tokens_, ranks_, outputs_});
    add_factor_gradients(d, d_middle);
    if (!dx) return;

    const Rows plus = into == Into::add ? rows_of(dx) : Rows();
    if (!norm_.weight) return multiply_back(d, rows_of(panel), rows_of(dx), plus);
    const Tensor d_normed = gpu_.temporary(kHalf, tokens_, inputs_);
    multiply_back(d, rows_of(panel), rows_of(d_normed), {});
    gpu_.stream().launch(NormalizeBackward{rows_of(before_norm_), rows_of(d_normed), rows_of(dx),
                                           span_of(norm_, tokens_), plus},
                         {tokens_});
  }

 private:
  struct Term : LoraFactors {
    /// The term's offset among the panel's extra rows and columns.
    int first;
    int rank;
  };

  int width() const { return outputs_ / (epilogue_.gated ? 2 : 1); }

  void prepare_input(const Tensor& x, bool saves) {
    x_ = gpu_.temporary(kHalf, tokens_, inputs_ + ranks_);
    const int padding = has_dropout_ ? ranks_ : 0;
    if (!norm_.weight) return gpu_.combine({rows_of(x), rows_of(x_), tokens_, inputs_, padding});
    if (saves) before_norm_ = gpu_.temporary(kHalf, tokens_, inputs_);
    gpu_.stream().launch(
        Normalize{rows_of(x), rows_of(x_), span_of(norm_, tokens_), padding, rows_of(before_norm_)},
        {tokens_});
  }

  Tensor make_panel() const {
    Tensor panel = gpu_.temporary(kHalf, outputs_ + ranks_, inputs_ + ranks_);
    Dequantize dequantize{.factor = 1};
    int row = 0;
    for (size_t i = 0; i < group_.size(); row += dequantize.bands[i++].rows) {
      const PackedMatrix& matrix = on_gpu(*group_[i].matrix).packed;
      dequantize.bands[i] = {matrix, 0, matrix.rows, rows_of(panel).from(row, 0)};
    }
    run_dequantize(gpu_, dequantize, narrow(std::ssize(group_)));

    const Rows a_rows = rows_of(panel).from(outputs_, 0);
    const Rows b_cols = rows_of(panel).from(0, inputs_);
    CombineBatch zeros;
    zeros.add({{}, a_rows, ranks_, inputs_});
    zeros.add({{}, b_cols, outputs_, ranks_});
    zeros.run(gpu_);
    CombineBatch factors;
    for (const Term& term : terms_) {
      factors.add({rows_of(term.a), a_rows.from(term.first, 0), term.rank, inputs_});
      factors.add({rows_of(term.b), b_cols.from(term.column, term.first), narrow(term.b.rows()),
                   term.rank, 0, term.scale});
    }
    factors.run(gpu_);
    return panel;
  }

  void drop(const Term& term, const Rows& from, const Rows& to, const Rows& plus = {}) const {
    gpu_.stream().launch(Dropout{from, to, plus, tokens_, inputs_, term.dropout, term.dropout_key},
                         vec8s_for(tokens_, inputs_));
  }

  /// Calls `visit(x, first, count)` for runs of the extra columns that see the same input.
  template <class Visitor>
  void for_each_input(const Visitor& visit) const {
    if (!has_dropout_) return visit(rows_of(x_), 0, ranks_);
    const Tensor seen = gpu_.temporary(kHalf, tokens_, inputs_);
    for (const Term& term : terms_) {
      drop(term, rows_of(x_), rows_of(seen));
      visit(rows_of(seen), term.first, round_up(term.rank, kVecSize));
    }
  }

  void multiply_by_a(const Rows& a_rows) const {
    for_each_input([&](const Rows& x, int first, std::int64_t count) {
      gpu_.stream().multiply({.a = x,
                              .b = a_rows.from(first, 0),
                              .result = rows_of(x_).from(0, inputs_ + first),
                              .m = tokens_,
                              .n = count,
                              .k = inputs_,
                              .b_transposed = true});
    });
  }

  void add_factor_gradients(const Rows& d, const Rows& d_middle) const {
    if (terms_.empty()) return;
    const Tensor d_a = gpu_.temporary(DType::float32, ranks_, inputs_);
    const Tensor d_b = gpu_.temporary(DType::float32, outputs_, ranks_);
    gpu_.stream().multiply({.a = d,
                            .b = rows_of(x_).from(0, inputs_),
                            .result = rows_of(d_b),
                            .m = outputs_,
                            .n = ranks_,
                            .k = tokens_,
                            .a_transposed = true});
    for_each_input([&](const Rows& x, int first, std::int64_t count) {
      gpu_.stream().multiply({.a = d_middle.from(0, first),
                              .b = x,
                              .result = rows_of(d_a).from(first, 0),
                              .m = count,
                              .n = inputs_,
                              .k = tokens_,
                              .a_transposed = true});
    });
    CombineBatch sums;
    const auto add = [&](const Rows& from, float factor, const Tensor& gradient) {
      if (!gradient) return;
      const Rows to = rows_of(gradient);
      sums.add(
          {from, to, narrow(gradient.rows()), narrow(gradient.cols()), 0, factor, nullptr, {}, to});
    };
    for (const Term& term : terms_) {
      add(rows_of(d_a).from(term.first, 0), 1, term.a_gradient);
      add(rows_of(d_b).from(term.column, term.first), term.scale, term.b_gradient);
    }
    sums.run(gpu_);
  }

  void multiply_back(const Rows& d, const Rows& panel, const Rows& dx, const Rows& plus) const {
    gpu_.stream().multiply(
        {d, panel, dx, plus, tokens_, inputs_, outputs_ + (has_dropout_ ? 0 : ranks_)});
    if (!has_dropout_) return;
    const Tensor d_seen = gpu_.temporary(kHalf, tokens_, inputs_);
    for (const Term& term : terms_) {
      const int first = outputs_ + term.first;
      gpu_.stream().multiply({.a = d.from(0, first),
                              .b = panel.from(first, 0),
                              .result = rows_of(d_seen),
                              .m = tokens_,
                              .n = inputs_,
                              .k = round_up(term.rank, kVecSize)});
      drop(term, rows_of(d_seen), dx, dx);
    }
  }

  CudaBackend& gpu_;
  std::vector<Weights> group_;
  std::vector<Term> terms_;
  Norm norm_;
  Epilogue epilogue_;
  int tokens_;
  int inputs_;
  int outputs_ = 0;
  int ranks_ = 0;
  bool has_dropout_ = false;

  // These are saved for the backward pass.
  Tensor before_norm_;
  Tensor x_;
  Tensor pre_activation_;
};

}  // namespace

bool CudaBackend::fuses_lora(std::span<const Weights> group, std::int64_t /*rank*/,
                             bool /*is_packed*/) const {
  std::int64_t outputs = 0;
  for (const auto& [matrix, bias, gain] : group) {
    if (gain || forward_arithmetic(matrix->format(), properties()).type != kHalf) return false;
    outputs += matrix->rows();
  }
  const std::int64_t inputs = group[0].matrix->cols();
  // A head that is not quantized is too large to copy.
  const bool is_too_large =
      !group[0].matrix->format().is_quantized() && outputs * inputs > kPanelWeights;
  return outputs % kTileCols == 0 && inputs % kTileCols == 0 && !is_too_large;
}

Tensor CudaBackend::lora_linear(const Tensor& x, std::span<const Weights> group,
                                std::span<const LoraFactors> terms, const LinearOptions& options,
                                LinearBackward* backward) {
  KBIT_CHECK(std::ssize(group) <= kMaxParts && terms.size() <= group.size());
  if (backward == nullptr && suits_gemv(group, x.rows(), properties()) &&
      std::ranges::all_of(terms, [](const LoraFactors& term) { return term.dropout == 0; })) {
    return lora_gemv(*this, x, group, terms, options);
  }
  LoraGemm gemm(*this, group, terms, options, narrow(x.rows()));
  Tensor y = gemm.forward(x, options.residual, backward != nullptr);
  if (backward != nullptr) {
    *backward = [gemm = std::move(gemm)](const Tensor& dy, const Tensor& dx, Into into) {
      gemm.backward(dy, dx, into);
    };
  }
  return y;
}

}  // namespace kbit::cuda
