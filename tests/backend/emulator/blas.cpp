// cuBLASLt, with its documented rules. Matrices lie column by column.
#include <array>
#include <cstring>
#include <utility>

#include <cublasLt.h>

#include "backend/emulator/card.h"
#include "base/dtype.h"

struct EmulatedBlas {};

struct EmulatedProduct {
  std::array<bool, 2> is_transposed{};
};

struct EmulatedLayout {
  kbit::DType dtype;
  size_t rows;
  size_t cols;
  size_t stride;

  size_t bytes() const { return ((cols - 1) * stride + rows) * kbit::size_of(dtype); }
  size_t offset(size_t col) const { return col * stride * kbit::size_of(dtype); }

  /// Without gaps, and transposed if asked.
  std::vector<float> read(const void* data, bool transposes) const {
    std::vector<float> values(rows * cols);
    std::vector<float> column(rows);
    for (size_t col = 0; col < cols; ++col) {
      kbit::convert(static_cast<const std::byte*>(data) + offset(col), dtype, column.data(),
                    kbit::DType::float32, rows);
      for (size_t row = 0; row < rows; ++row)
        values[transposes ? row * cols + col : col * rows + row] = column[row];
    }
    return values;
  }
};

namespace {

cublasStatus_t rejected(const char* rule) {
  kbit::emulator::broken_rule() = rule;
  return CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t check_shapes(const EmulatedProduct& product, const EmulatedLayout& a,
                            const EmulatedLayout& b, const EmulatedLayout& c,
                            const EmulatedLayout& d) {
  const auto [m, k] =
      product.is_transposed[0] ? std::pair(a.cols, a.rows) : std::pair(a.rows, a.cols);
  const auto [l, n] =
      product.is_transposed[1] ? std::pair(b.cols, b.rows) : std::pair(b.rows, b.cols);
  if (k != l || d.rows != m || d.cols != n || c.rows != m || c.cols != n)
    return rejected("the matrices' sizes do not fit together");
  if (a.dtype != b.dtype || c.dtype != d.dtype ||
      (d.dtype != a.dtype && d.dtype != kbit::DType::float32)) {
    return rejected("the factors have one type, and the result that or float32");
  }
  if (a.dtype == kbit::DType::bfloat16 && kbit::emulator::Card::current()->settings.capability < 80)
    return rejected("bfloat16 needs compute capability 8.0");
  return CUBLAS_STATUS_SUCCESS;
}

template <class Value>
cublasStatus_t read_attribute(Value& target, const void* value, size_t bytes) {
  if (bytes != sizeof target) return rejected("the attribute has another size");
  std::memcpy(&target, value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

template <class T>
cublasStatus_t create(T** handle, T value = {}) {
  *handle = new T(value);
  return CUBLAS_STATUS_SUCCESS;
}

template <class T>
cublasStatus_t destroy(T* handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

const char* cublasLtGetStatusString(cublasStatus_t /*status*/) {
  return kbit::emulator::broken_rule();
}
size_t cublasLtGetVersion() {
  return 130000;
}
cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  return create(handle);
}
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  return destroy(handle);
}
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return destroy(layout);
}
cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* product, cublasComputeType_t /*sums*/,
                                        cudaDataType_t scale) {
  return scale == CUDA_R_32F ? create(product) : rejected("float32 sums take float32 scales");
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t product) {
  return destroy(product);
}
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return create(preference);
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return destroy(preference);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType_t type,
                                          std::uint64_t rows, std::uint64_t cols, std::int64_t ld) {
  using kbit::DType;
  if (rows == 0 || cols == 0 || std::cmp_less(ld, rows))
    return rejected("a matrix is not empty, and its leading dimension is at least its rows");
  const std::array dtypes{DType::float32, DType::float16, DType::bfloat16};
  return create(layout, {dtypes.at(type), rows, cols, static_cast<size_t>(ld)});
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t product,
                                              cublasLtMatmulDescAttributes_t name,
                                              const void* value, size_t bytes) {
  std::int32_t operation = CUBLAS_OP_N;
  const cublasStatus_t status = read_attribute(operation, value, bytes);
  product->is_transposed.at(name) = operation == CUBLAS_OP_T;
  return status;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t name,
                                                    const void* value, size_t bytes) {
  if (name == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES)
    return read_attribute(preference->workspace_bytes, value, bytes);
  std::uint32_t mask = 0;
  const bool is_mask = name == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK;
  return read_attribute(is_mask ? mask : preference->alignments[name], value, bytes);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t /*handle*/,
                                              cublasLtMatmulDesc_t product,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int /*wanted*/,
                                              cublasLtMatmulHeuristicResult_t* results,
                                              int* found) {
  results->algo = *preference;
  *found = 1;
  return check_shapes(*product, *a, *b, *c, *d);
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t product,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
  const std::array<const void*, 4> data{a, b, c, d};
  const std::array layouts{*a_layout, *b_layout, *c_layout, *d_layout};
  if (!stream->is_current()) return rejected("the stream is not the current device's");
  for (size_t i = 0; i < data.size(); ++i) {
    if (!stream->card->holds(data[i], layouts[i].bytes()))
      return rejected("a matrix must lie within one allocation on the device");
    if (reinterpret_cast<std::uintptr_t>(data[i]) % algorithm->alignments[i] != 0)
      return rejected("a matrix is not aligned as the algorithm was promised");
  }
  if (workspace_bytes < algorithm->workspace_bytes ||
      !stream->card->holds(workspace, workspace_bytes))
    return rejected("the workspace is not what the algorithm was promised");
  if (c == d && c_layout != d_layout) return rejected("a product in place has one layout");

  stream->add([data, d, layouts, is_transposed = product->is_transposed,
               factor = *static_cast<const float*>(alpha),
               kept = *static_cast<const float*>(beta)] {
    const std::vector<float> first = layouts[0].read(data[0], is_transposed[0]);
    const std::vector<float> second = layouts[1].read(data[1], is_transposed[1]);
    const EmulatedLayout& result = layouts[3];
    const size_t m = result.rows;
    const size_t k = first.size() / m;
    const std::vector<float> added =
        kept != 0 ? layouts[2].read(data[2], false) : std::vector<float>(m * result.cols);
    for (size_t col = 0; col < result.cols; ++col) {
      std::vector<float> sums(m);
      for (size_t i = 0; i < k; ++i) {
        const float weight = second[col * k + i];
        for (size_t row = 0; row < m; ++row) sums[row] += first[i * m + row] * weight;
      }
      for (size_t row = 0; row < m; ++row)
        sums[row] = factor * sums[row] + kept * added[col * m + row];
      kbit::convert(sums.data(), kbit::DType::float32,
                    static_cast<std::byte*>(d) + result.offset(col), result.dtype, m);
    }
  });
  return check_shapes(*product, layouts[0], layouts[1], layouts[2], layouts[3]);
}
