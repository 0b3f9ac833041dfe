// The fallbacks must be right on a device whose memory the host cannot read.
#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "backend/conformance.h"
#include "backend/reference/reference_backend.h"
#include "support/support.h"

namespace kbit {
namespace {

/// Overrides only the pure virtual methods. It stores every byte inverted, so a fallback that
/// bypasses `read` or `write` gets wrong values.
class MinimalBackend final : public Backend {
 public:
  DeviceInfo info() const override { return {.device = "minimal"}; }
  Capabilities capabilities() const override { return {}; }
  double measure_bandwidth() override { return 0; }

  Tensor temporary(DType dtype, std::int64_t rows, std::int64_t cols) override {
    return allocate(dtype, rows, cols);
  }
  Tensor allocate(DType dtype, std::int64_t rows, std::int64_t cols) override {
    const auto bytes = std::make_shared<std::vector<std::byte>>(rows * cols * size_of(dtype));
    return {*this, {bytes, bytes->data()}, dtype, rows, cols};
  }
  void write(const Tensor& target, const void* source) override {
    invert(source, target.bytes(), target.data<std::byte>());
  }
  void read(const Tensor& source, void* target) override {
    invert(source.data<std::byte>(), source.bytes(), target);
  }

  std::shared_ptr<const Matrix> pack(const MatrixFormat& format, WeightSource& source) override {
    return core_.pack(format, source);
  }
  std::shared_ptr<const Matrix> pack(const MatrixFormat& format, const quant::Int8Matrix& source,
                                     std::int64_t first_row) override {
    return core_.pack(format, source, first_row);
  }
  std::uint64_t packed_bytes(const MatrixFormat& format) const override {
    return core_.packed_bytes(format);
  }
  Tensor squared_row_norms(const Matrix& matrix) override {
    return copy_to(*this, core_.squared_row_norms(matrix));
  }
  Tensor linear(const Tensor& x, std::span<const Weights> group,
                const LinearOptions& options) override {
    LinearOptions epilogue = options;
    epilogue.norm = nullptr;
    epilogue.residual = to_core(options.residual);
    const Tensor input = options.norm != nullptr ? normalize(x, *options.norm) : x;
    return copy_to(*this, core_.linear(to_core(input), to_core(group), epilogue));
  }
  void linear_backward(const Tensor& dy, std::span<const Weights> group, const Tensor& dx,
                       Into into) override {
    const Tensor sum = to_core(dx);
    core_.linear_backward(to_core(dy), to_core(group), sum, into);
    write(dx, sum.data<float>());
  }

  std::unique_ptr<KvCache> make_kv_cache(const AttentionShape& shape, DType dtype,
                                         int blocks) override {
    return core_.make_kv_cache(shape, dtype, blocks);
  }
  std::uint64_t kv_block_bytes(const AttentionShape& shape, DType dtype) const override {
    return core_.kv_block_bytes(shape, dtype);
  }
  void store_kv(const Tensor& x, KvCache& cache, const BatchLayout& layout) override {
    core_.store_kv(to_core(x), cache, to_core(layout));
  }
  Tensor attend(const Tensor& x, const KvCache& cache, const BatchLayout& layout,
                const AttentionParams& params) override {
    AttentionParams core_params = params;
    core_params.slopes = to_core(params.slopes);
    core_params.sinks = to_core(params.sinks);
    return copy_to(*this, core_.attend(to_core(x), cache, to_core(layout), core_params));
  }

 private:
  static void invert(const void* source, size_t bytes, void* target) {
    const auto* first = static_cast<const std::byte*>(source);
    std::transform(first, first + bytes, static_cast<std::byte*>(target),
                   [](std::byte byte) { return ~byte; });
  }

  static Tensor copy_to(Backend& backend, const Tensor& x) {
    if (!x) return {};
    Tensor y = backend.allocate(x.dtype(), x.rows(), x.cols());
    backend.write(y, x.backend().download<std::byte>(x).data());
    return y;
  }

  Tensor to_core(const Tensor& x) { return copy_to(core_, x); }
  BatchLayout to_core(const BatchLayout& layout) {
    return {to_core(layout.positions), to_core(layout.sequences), to_core(layout.block_table),
            to_core(layout.lengths)};
  }
  std::vector<Weights> to_core(std::span<const Weights> group) {
    std::vector<Weights> copies;
    for (const auto& [matrix, bias, gain] : group)
      copies.push_back({matrix, to_core(bias), to_core(gain)});
    return copies;
  }

  ReferenceBackend core_;
};

TEST(Fallbacks, MakeABackEndWithOnlyTheRequiredOperationsConform) {
  MinimalBackend backend;
  const ConformanceReport report = check_conformance(backend, Effort::quick);
  EXPECT_GE(report.checks.size(), 20);
  for (const KernelCheck& check : report.checks) EXPECT_EQ(check.error, 0) << check.kernel;
}

}  // namespace
}  // namespace kbit
