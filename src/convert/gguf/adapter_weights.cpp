#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include "base/interrupt.h"
#include "base/lanes.h"
#include "convert/gguf/weights.h"

namespace kbit {
namespace {

void require_plain_lora(const AdapterTensor& tensor, const LoadPlan& plan) {
  using enum AdapterTensor::Kind;
  const ModuleName name = tensor.site.spec.id.name;
  std::string_view extra;
  if (name == ModuleName::position_embedding) extra = "is on the position embedding";
  if ((name == ModuleName::embedding || name == ModuleName::head) && plan.saves_tied())
    extra = "is on a tied embedding or head";
  if (tensor.kind == magnitude) extra = "belongs to DoRA";
  if (tensor.kind == bias || tensor.kind == b_bias) extra = "is a bias";
  if (tensor.kind == weight) extra = "is a whole weight";
  if (tensor.kind == token_rows) extra = "holds trained tokens' rows";
  if (extra.empty()) return;
  throw error("the adapter's tensor {} {}, which a GGUF LoRA has no place for", tensor.name, extra)
      .cure("drop --adapter-only, to export the merged model");
}

/// The sum is in double, since the drift is a small difference of such sums.
double dot_in_double(const float* x, const float* y, size_t count) {
  std::array<double, 16> sums{};
  size_t i = 0;
  lanes::run([&] {
    for (; i + sums.size() <= count; i += sums.size()) {
      for (size_t k = 0; k < sums.size(); ++k) sums[k] += static_cast<double>(x[i + k]) * y[i + k];
    }
  });
  for (; i < count; ++i) sums[0] += static_cast<double>(x[i]) * y[i];
  return std::reduce(sums.begin(), sums.end());
}

/// The Frobenius inner product of two updates. They are materialized only if the rank is so high
/// that the rank × rank form would cost more.
double inner_product_of(const LowRankUpdate& x, const LowRankUpdate& y) {
  const size_t rank = x.rank;
  const size_t rows = x.left.size() / rank;
  const size_t cols = x.cols;
  double sum = 0;
  if (rank * (rows + cols) > rows * cols) {
    for (std::int64_t row = 0; std::cmp_less(row, rows); ++row) {
      check_interrupt();
      std::vector<float> p(cols);
      std::vector<float> q(cols);
      x.add_to(p, row);
      y.add_to(q, row);
      sum += dot_in_double(p.data(), q.data(), cols);
    }
    return sum;
  }
  const std::vector<float> p = transposed_values(x.left, rows);
  const std::vector<float> q = transposed_values(y.left, rows);
  for (size_t i = 0; i < rank; ++i) {
    check_interrupt();
    for (size_t j = 0; j < rank; ++j) {
      sum += dot_in_double(&p[i * rows], &q[j * rows], rows) *
             dot_in_double(&x.right[i * cols], &y.right[j * cols], cols);
    }
  }
  return sum;
}

/// The update of the tensor's rows and columns, padded with zeros to `rank`, and multiplied by
/// `factor`.
LowRankUpdate update_of_tensor(const LowRankUpdate& whole, const GgufTensor& tensor, int rank,
                               float factor) {
  const GgufOrder sources = tensor.source_rows({0, tensor.spec.rows});
  LowRankUpdate part{rank, tensor.spec.cols, std::vector<float>(sources.size() * rank),
                     whole.right};
  part.right.resize(rank * part.cols);
  tensor.permute_columns(part.right);
  for (size_t row = 0; row < sources.size(); ++row) {
    for (int k = 0; k < whole.rank; ++k) {
      part.left[row * rank + k] =
          whole.left[sources[row] * whole.rank + k] * (factor * tensor.factor_of(sources[row]));
    }
  }
  return part;
}

void append_encoded(std::vector<float>& values, gguf::Type type, std::vector<std::byte>& bytes) {
  const size_t start = bytes.size();
  bytes.resize(start + gguf::bytes_of(type, std::ssize(values)));
  gguf::encode(type, values, &bytes[start]);
}

}  // namespace

GgufAdapter::GgufAdapter(const LoadPlan& plan, const GgufLayout& layout, const AdapterPlan& adapter,
                         gguf::Type type, float alpha)
    : type_(type), alpha_(alpha) {
  for (const AdapterTensor& tensor : adapter.tensors) require_plain_lora(tensor, plan);
  const Updates updates(&adapter);
  for (const GgufTensor& tensor : layout.tensors) {
    int rank = 0;
    for (const ModuleId source : tensor.sources) {
      if (const AdapterTensor* a = updates.find(source, Updates::Kind::a))
        rank = std::max(rank, a->rank);
    }
    if (rank == 0) continue;
    if (!tensor.takes_lora) {
      throw error(
          "the adapter changes {}, to which llama.cpp's {} architecture cannot apply a LoRA",
          plan.module_with(tensor.sources.front()).name, layout.architecture.name)
          .cure("drop --adapter-only, to export the merged model, or train without that module");
    }
    const auto [a, b] = tensor.lora_shapes(rank);
    add({tensor.name + ".lora_a", type, a});
    add({tensor.name + ".lora_b", type, b});
    adapted_.emplace_back(tensor, rank);
  }
}

MergeMetrics GgufAdapter::write(gguf::Writer& writer, Merger& merger) const {
  MergeMetrics metrics;
  for (const auto& [tensor, rank] : adapted_) {
    const std::int64_t cols = tensor.spec.cols;
    const bool is_table = tensor.spec.kind == ModuleKind::embedding;
    const float scale = alpha_ / static_cast<float>(rank);
    std::vector<std::byte> left;
    std::vector<std::byte> right;
    for (const ModuleId source : tensor.sources) {
      check_interrupt();
      const LowRankUpdate exact = update_of_tensor(
          merger.updates().low_rank(merger.module(source).spec), tensor, rank, 1 / scale);
      LowRankUpdate rounded = exact;
      append_encoded(rounded.left, type_, left);
      if (is_table) rounded.right = transposed_values(rounded.right, rank);
      append_encoded(rounded.right, type_, right);
      if (is_table) rounded.right = transposed_values(rounded.right, cols);

      const double update = inner_product_of(exact, exact);
      const double along = inner_product_of(exact, rounded);
      const double miss = update - 2 * along + inner_product_of(rounded, rounded);
      if (!std::isfinite(miss)) {
        throw error("the adapter's values for {} are too large for that type", tensor.name)
            .cure("give --type bf16 or f32");
      }
      const double square = scale * scale;
      metrics += {.error = square * std::max(miss, 0.0),
                  .update = square * update,
                  .along = square * along};
    }
    writer.write(is_table ? left : right);
    writer.write(is_table ? right : left);
  }
  return metrics;
}

}  // namespace kbit
