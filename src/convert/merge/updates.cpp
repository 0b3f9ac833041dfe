#include "convert/merge/updates.h"

#include <algorithm>
#include <array>

#include "base/lanes.h"

namespace kbit {
namespace {

/// Sums the terms before it adds them, so that the weight is rounded once.
template <int Rows>
void add_products(const LowRankUpdate& update, const float* left, float* rows) {
  constexpr int kWidth = 2 * lanes::kCount;
  const int rank = update.rank;
  const std::int64_t cols = update.cols;
  std::int64_t col = 0;
  for (; col + kWidth <= cols; col += kWidth) {
    std::array<lanes::Floats, 2 * Rows> sums{};
    for (int k = 0; k < rank; ++k) {
      const float* right = &update.right[k * cols + col];
      for (int i = 0; i < 2 * Rows; ++i)
        sums[i] += left[i / 2 * rank + k] * lanes::load(right + i % 2 * lanes::kCount);
    }
    for (int i = 0; i < 2 * Rows; ++i) {
      float* place = rows + i / 2 * cols + col + i % 2 * lanes::kCount;
      lanes::store(lanes::load(place) + sums[i], place);
    }
  }
  for (; col < cols; ++col) {
    for (int row = 0; row < Rows; ++row) {
      float sum = 0;
      for (int k = 0; k < rank; ++k) sum += left[row * rank + k] * update.right[k * cols + col];
      rows[row * cols + col] += sum;
    }
  }
}

}  // namespace

void LowRankUpdate::add_to(std::span<float> rows, std::int64_t first) const {
  if (rank == 0) return;
  const std::int64_t count = std::ssize(rows) / cols;
  lanes::run([&] {
    std::int64_t row = 0;
    for (; row + 4 <= count; row += 4)
      add_products<4>(*this, &left[(first + row) * rank], &rows[row * cols]);
    for (; row < count; ++row)
      add_products<1>(*this, &left[(first + row) * rank], &rows[row * cols]);
  });
}

void TokenRows::copy_to(std::span<float> rows, std::int64_t first) const {
  for (size_t i = 0; i < tokens.size(); ++i) {
    const std::int64_t cols = std::ssize(values) / std::ssize(tokens);
    const std::int64_t start = (tokens[i] - first) * cols;
    if (start >= 0 && start < std::ssize(rows)) std::copy_n(&values[i * cols], cols, &rows[start]);
  }
}

Updates::Updates(const AdapterPlan* adapter) {
  if (adapter == nullptr) return;
  for (const AdapterTensor& tensor : adapter->tensors) {
    if (tensor.is_in_base) continue;
    const Site& site = tensor.site;
    ModuleId id = site.spec.id;
    if (site.experts == 0) tensors_[{id, tensor.kind}] = &tensor;
    if (tensor.tied_module) tensors_.try_emplace({*tensor.tied_module, tensor.kind}, &tensor);
    for (id.expert = 0; id.expert < site.experts; ++id.expert) {
      tensors_[{id, tensor.kind}] = &tensor;
      if (site.parts == 2) tensors_[{id.sibling(1), tensor.kind}] = &tensor;
    }
  }
}

const AdapterTensor* Updates::find(ModuleId module, Kind kind) const {
  const auto found = tensors_.find({module, kind});
  return found != tensors_.end() ? found->second : nullptr;
}

const std::vector<float>& Updates::values(const AdapterTensor& tensor) {
  std::erase_if(values_, [&](const auto& entry) {
    return entry.first->site.spec.id.layer != tensor.site.spec.id.layer;
  });
  std::vector<float>& kept = values_[&tensor];
  if (kept.empty()) kept = tensor.from_stored(*tensor.stored);
  return kept;
}

TokenRows Updates::token_rows(ModuleId module) const {
  const AdapterTensor* tensor = find(module, Kind::token_rows);
  if (tensor == nullptr) return {};
  return {tensor->tokens, tensor->from_stored(*tensor->stored)};
}

LowRankUpdate Updates::low_rank(const ModuleSpec& module) {
  const AdapterTensor* first = find(module.id, Kind::a);
  if (first == nullptr) return {};
  const Site& site = first->site;
  const std::vector<float>& a = values(*first);
  const std::vector<float>& b = values(*find(module.id, Kind::b));
  const int rank = first->rank;
  LowRankUpdate update{rank, module.cols};
  if (module.kind == ModuleKind::embedding) {
    update.left = transposed_values(a, rank);
    update.right = transposed_values(b, module.cols);
  } else {
    // In stacked MoE weights, an expert's up projection rows follow its gate rows.
    const std::int64_t expert = site.experts > 0 ? module.id.expert : 0;
    const std::int64_t row =
        expert * site.spec.rows + (module.id.name == site.spec.id.name ? 0 : module.rows);
    update.left.assign(&b[row * rank], &b[row * rank] + module.rows * rank);
    update.right.assign(&a[expert * rank * module.cols],
                        &a[expert * rank * module.cols] + rank * module.cols);
  }
  for (float& value : update.left) value *= first->scale;
  if (const AdapterTensor* magnitude = find(module.id, Kind::magnitude))
    update.magnitude = values(*magnitude);
  return update;
}

}  // namespace kbit
