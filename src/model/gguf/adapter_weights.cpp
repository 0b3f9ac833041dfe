#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/interrupt.h"
#include "model/gguf/weights.h"

namespace kbit {
namespace {

void require_plain_lora(const AdapterTensor& tensor, const LoadPlan& plan) {
  using enum AdapterTensor::Kind;
  const Role role = tensor.site.spec.id.role;
  std::string_view extra;
  if (role == Role::position_embedding) extra = "is on the table of positions";
  if ((role == Role::embedding || role == Role::head) && plan.saves_tied())
    extra = "is on a tied embedding or head";
  if (tensor.kind == magnitude) extra = "belongs to DoRA";
  if (tensor.kind == bias || tensor.kind == b_bias) extra = "is a bias";
  if (tensor.kind == weight) extra = "is a whole weight";
  if (extra.empty()) return;
  throw error("the adapter's tensor {} {}, which a GGUF LoRA has no place for", tensor.name, extra)
      .cure("drop --adapter-only, to export the merged model");
}

/// The dot products of each of the `rank` rows of `x` with each of those of `y`.
std::vector<double> row_products(const std::vector<float>& x, const std::vector<float>& y,
                                 int rank) {
  const size_t cols = x.size() / rank;
  std::vector<double> products(static_cast<size_t>(rank) * rank);
  for (size_t i = 0; i < products.size(); ++i) {
    const float* p = &x[i / rank * cols];
    const float* q = &y[i % rank * cols];
    for (size_t col = 0; col < cols; ++col) products[i] += static_cast<double>(p[col]) * q[col];
  }
  return products;
}

/// The sum over all elements of the one update times the other. They are formed only if the rank is
/// so high that its square would cost more.
double inner_product_of(const LowRankUpdate& x, const LowRankUpdate& y) {
  const size_t rows = x.left.size() / x.rank;
  if (x.left.size() + x.right.size() > rows * x.cols) {
    double sum = 0;
    for (size_t row = 0; row < rows; ++row) {
      check_interrupt();
      std::vector<float> p(x.cols);
      std::vector<float> q(x.cols);
      x.add_to(p, static_cast<std::int64_t>(row));
      y.add_to(q, static_cast<std::int64_t>(row));
      sum += row_products(p, q, 1)[0];
    }
    return sum;
  }
  const std::vector<double> lefts =
      row_products(transposed_values(x.left, rows), transposed_values(y.left, rows), x.rank);
  const std::vector<double> rights = row_products(x.right, y.right, x.rank);
  return std::inner_product(lefts.begin(), lefts.end(), rights.begin(), 0.0);
}

/// The slice's share of `whole`, padded with zeros to `rank`, and multiplied by `factor`.
LowRankUpdate share_of(const LowRankUpdate& whole, const GgufSlice& slice, std::int64_t cols,
                       int rank, float factor) {
  LowRankUpdate share{rank, cols, std::vector<float>(slice.rows * rank), whole.right};
  share.right.resize(rank * cols);
  for (std::int64_t row = 0; row < slice.rows; ++row) {
    const std::int64_t source = slice.first_row + row;
    for (int k = 0; k < whole.rank; ++k) {
      share.left[row * rank + k] =
          whole.left[source * whole.rank + k] * (factor * slice.factor_of(source));
    }
  }
  slice.reorder(std::as_writable_bytes(std::span(share.left)), rank * sizeof(float));
  return share;
}

void append_encoded(std::vector<float>& values, gguf::Type type, std::vector<std::byte>& bytes) {
  const size_t start = bytes.size();
  bytes.resize(start + gguf::bytes_of(type, std::ssize(values)));
  gguf::encode(type, values, &bytes[start]);
}

}  // namespace

GgufAdapter::GgufAdapter(const LoadPlan& plan, const GgufArchitecture& architecture,
                         const AdapterPlan& adapter, gguf::Type type, float alpha)
    : type_(type), alpha_(alpha) {
  for (const AdapterTensor& tensor : adapter.tensors) require_plain_lora(tensor, plan);
  const Updates updates(&adapter);
  for (GgufModule& module : gguf_layout(plan, architecture)) {
    int rank = 0;
    for (const GgufSlice& slice : module.slices) {
      if (const AdapterTensor* a = updates.find(slice.module, Updates::Kind::a))
        rank = std::max(rank, a->rank);
    }
    if (rank == 0) continue;
    const ModuleSpec& spec = module.spec;
    std::vector<std::int64_t> a = module.shape();
    std::vector<std::int64_t> b = a;
    a[a.size() - 2] = b.back() = rank;
    if (spec.kind == ModuleKind::table) {
      a = {spec.rows, rank};
      b = {spec.cols, rank};
    }
    add({module.name + ".weight.lora_a", type, a});
    add({module.name + ".weight.lora_b", type, b});
    modules_.emplace_back(std::move(module), rank);
  }
}

Drift GgufAdapter::write(gguf::Writer& writer, Merger& merger) const {
  Drift drift;
  for (const auto& [module, rank] : modules_) {
    const std::int64_t cols = module.spec.cols;
    const bool is_table = module.spec.kind == ModuleKind::table;
    const float scale = alpha_ / static_cast<float>(rank);
    std::vector<std::byte> left;
    std::vector<std::byte> right;
    for (const GgufSlice& slice : module.slices) {
      check_interrupt();
      const LowRankUpdate exact =
          share_of(merger.updates().low_rank(merger.module(slice.module).spec), slice, cols, rank,
                   1 / scale);
      LowRankUpdate rounded = exact;
      append_encoded(rounded.left, type_, left);
      if (is_table) rounded.right = transposed_values(rounded.right, rank);
      append_encoded(rounded.right, type_, right);
      if (is_table) rounded.right = transposed_values(rounded.right, cols);

      const double update = inner_product_of(exact, exact);
      const double miss =
          update - 2 * inner_product_of(exact, rounded) + inner_product_of(rounded, rounded);
      if (!std::isfinite(miss)) {
        throw error("the adapter's values for {} are too large for that type", module.name)
            .cure("give --type bf16 or f32");
      }
      drift += {scale * scale * std::max(miss, 0.0), scale * scale * update};
    }
    writer.write(is_table ? left : right);
    writer.write(is_table ? right : left);
  }
  return drift;
}

}  // namespace kbit
