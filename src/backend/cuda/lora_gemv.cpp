// LoRA through the GEMV, with any number of adapters in a batch, as in Punica (Chen et al., 2023).
// One kernel computes x · Aᵀ with each token's own A, and the GEMV's epilogue applies its B.
#include <algorithm>

#include "backend/cuda/matmul.h"
#include "base/error.h"

namespace kbit::cuda {
namespace {

class LoraGemv {
 public:
  LoraGemv(CudaBackend& gpu, const Tensor& x, std::span<const Weights> group,
           const LinearOptions& options, int max_rank)
      : gpu_(gpu), x_(x), group_(group), options_(options) {
    // The kernels apply only RMSNorm themselves.
    if (options.norm != nullptr && options.norm->bias) {
      x_ = gpu.normalize(x, *options.norm);
      options_.norm = nullptr;
    }
    const std::int64_t places = x.rows() * kMaxParts;
    expansions_ = gpu.temporary(DType::uint8, places, sizeof(ShrunkRows::Expansion));
    middle_ = gpu.temporary(DType::float32, places, max_rank);
    shrink_ = {
        .x = rows_of(x_),
        .cols = narrow(x.cols()),
        .shrunk = {expansions_.data<ShrunkRows::Expansion>(), middle_.data<float>(), max_rank}};
    if (options_.norm == nullptr) return;
    shrink_.norm_weight = rows_of(options_.norm->weight);
    shrink_.epsilon = options_.norm->epsilon;
  }

  /// Updates must come in the order of their rows.
  void add(std::int64_t first_row, std::int64_t rows, int part, const LoraShrink::Term& term) {
    if (count_ == 0 || shrink_.segments[count_ - 1].first_row != first_row) {
      KBIT_CHECK(first_row >= end_row_);
      if (count_ == LoraShrink::kMaxSegments) shrink_up_to(first_row);
      shrink_.segments[count_++] = {narrow(first_row), narrow(rows)};
      end_row_ = first_row + rows;
    }
    shrink_.segments[count_ - 1].terms[part] = term;
  }

  Tensor run() {
    shrink_up_to(x_.rows());
    return gemv(gpu_, x_, group_, options_, shrink_.shrunk);
  }

 private:
  void shrink_up_to(std::int64_t row) {
    gpu_.stream().launch(shrink_,
                         {shrink_.shrunk.max_rank, row - shrink_.first_row, std::ssize(group_)});
    shrink_.first_row = narrow(row);
    count_ = 0;
  }

  CudaBackend& gpu_;
  Tensor x_;
  std::span<const Weights> group_;
  LinearOptions options_;
  Tensor expansions_;
  Tensor middle_;
  LoraShrink shrink_{};
  int count_ = 0;
  std::int64_t end_row_ = 0;
};

}  // namespace

Tensor lora_gemv(CudaBackend& gpu, const Tensor& x, std::span<const Weights> group,
                 std::span<const LoraFactors> terms, const LinearOptions& options) {
  if (terms.empty()) return gemv(gpu, x, group, options);
  const auto rank_of = [](const LoraFactors& term) { return narrow(term.a.rows()); };
  LoraGemv product(gpu, x, group, options, rank_of(*std::ranges::max_element(terms, {}, rank_of)));
  for (const LoraFactors& term : terms) {
    // A term may cover several matrices.
    std::int64_t row = -term.column;
    for (int part = 0; part < std::ssize(group); row += group[part++].matrix->rows()) {
      if (row < 0 || row >= term.b.rows()) continue;
      product.add(0, x.rows(), part,
                  {term.a.data<float>(), term.b.data<float>(row), rank_of(term), term.scale});
    }
  }
  return product.run();
}

Tensor CudaBackend::multi_lora_linear(const Tensor& x, std::span<const Weights> group,
                                      std::span<const LoraSegment> updates,
                                      const LinearOptions& options) {
  if (updates.empty()) return linear(x, group, options);
  if (!suits_gemv(group, x.rows(), properties()))
    return LoraOps::multi_lora_linear(x, group, updates, options);
  const auto rank_of = [](const LoraSegment& update) { return update.factors->rank; };
  LoraGemv product(*this, x, group, options,
                   rank_of(*std::ranges::max_element(updates, {}, rank_of)));
  for (const auto& [factors, part, first_row, rows] : updates) {
    product.add(
        first_row, rows, part,
        {factors->a.data<float>(), factors->b.data<float>(), factors->rank, factors->scale});
  }
  return product.run();
}

}  // namespace kbit::cuda
