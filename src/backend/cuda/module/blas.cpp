#include "backend/cuda/module/blas.h"

#include <algorithm>
#include <string>
#include <type_traits>

#include "backend/cuda/module/status.h"

namespace kbit::cuda {
namespace {

/// What NVIDIA recommends for Hopper and later.
constexpr size_t kWorkspaceBytes = size_t{32} << 20;

void check_blas(cublasStatus_t status, const std::string& doing) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw Error("cuBLASLt failed in " + doing + ": " + cublasLtGetStatusString(status),
              "use --device cpu, and please report this");
}

cudaDataType_t blas_type(DType dtype) {
  if (dtype == DType::float32) return CUDA_R_32F;
  return dtype == DType::float16 ? CUDA_R_16F : CUDA_R_16BF;
}

std::uint32_t alignment_of(const Rows& rows) {
  const auto address = reinterpret_cast<std::uintptr_t>(rows.data) | 256;
  return static_cast<std::uint32_t>(address & -address);
}

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

/// cuBLASLt's matrices are column-major, so it sees the transpose of each.
Owned<cublasLtMatrixLayout_t> layout_of(const Rows& matrix, std::int64_t rows, std::int64_t cols,
                                        bool is_transposed = false) {
  if (is_transposed) std::swap(rows, cols);
  cublasLtMatrixLayout_t layout = nullptr;
  check_blas(
      cublasLtMatrixLayoutCreate(&layout, blas_type(matrix.dtype), cols, rows, matrix.stride),
      "describing a matrix");
  return {layout, cublasLtMatrixLayoutDestroy};
}

/// cuBLASLt needs a matrix C even when beta is 0.
const Rows& addend_of(const Gemm& gemm) {
  return gemm.plus ? gemm.plus : gemm.result;
}

}  // namespace

/// Computes resultᵀ = bᵀ · aᵀ, so the library's first operand is `b`.
class Blas::Plan {
 public:
  Plan(cublasLtHandle_t handle, const Gemm& gemm)
      : first_(layout_of(gemm.b, gemm.k, gemm.n, gemm.b_transposed)),
        second_(layout_of(gemm.a, gemm.m, gemm.k, gemm.a_transposed)),
        addend_(layout_of(addend_of(gemm), gemm.m, gemm.n)),
        result_(layout_of(gemm.result, gemm.m, gemm.n)) {
    cublasLtMatmulDesc_t matmul = nullptr;
    // This compute type never rounds float32 to TF32.
    check_blas(cublasLtMatmulDescCreate(&matmul, CUBLAS_COMPUTE_32F, CUDA_R_32F),
               "describing a GEMM");
    matmul_.reset(matmul);
    transpose(CUBLASLT_MATMUL_DESC_TRANSA, gemm.b_transposed);
    transpose(CUBLASLT_MATMUL_DESC_TRANSB, gemm.a_transposed);
    choose_algorithm(handle, gemm);
  }

  void run(cublasLtHandle_t handle, const Gemm& gemm, void* workspace, cudaStream_t stream) const {
    const float beta = gemm.plus ? 1 : 0;
    // An in-place GEMM must name one layout twice.
    const auto& addend = addend_of(gemm).data == gemm.result.data ? result_ : addend_;
    check_blas(
        cublasLtMatmul(handle, matmul_.get(), &gemm.factor, gemm.b.data, first_.get(), gemm.a.data,
                       second_.get(), &beta, addend_of(gemm).data, addend.get(), gemm.result.data,
                       result_.get(), &algorithm_, workspace, kWorkspaceBytes, stream),
        "a GEMM");
  }

 private:
  void transpose(cublasLtMatmulDescAttributes_t factor, bool is_transposed) {
    const std::int32_t operation = is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    check_blas(cublasLtMatmulDescSetAttribute(matmul_.get(), factor, &operation, sizeof operation),
               "describing a GEMM");
  }

  void choose_algorithm(cublasLtHandle_t handle, const Gemm& gemm) {
    cublasLtMatmulPreference_t created = nullptr;
    check_blas(cublasLtMatmulPreferenceCreate(&created), "choosing an algorithm");
    const Owned<cublasLtMatmulPreference_t> preference(created, cublasLtMatmulPreferenceDestroy);
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
      check_blas(cublasLtMatmulPreferenceSetAttribute(created, name, &value, sizeof value),
                 "choosing an algorithm");
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{kWorkspaceBytes});
    // The other ways to split a sum round its parts to the result's type.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(gemm.b));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(gemm.a));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(addend_of(gemm)));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(gemm.result));

    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    const cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(handle, matmul_.get(), first_.get(), second_.get(),
                                       addend_.get(), result_.get(), created, 1, &best, &found);
    check_blas(status == CUBLAS_STATUS_SUCCESS && found == 0 ? CUBLAS_STATUS_NOT_SUPPORTED : status,
               "choosing an algorithm for " + std::to_string(gemm.m) + " by " +
                   std::to_string(gemm.k) + " by " + std::to_string(gemm.n));
    check_blas(best.state, "choosing an algorithm");
    algorithm_ = best.algo;
  }

  Owned<cublasLtMatrixLayout_t> first_;
  Owned<cublasLtMatrixLayout_t> second_;
  Owned<cublasLtMatrixLayout_t> addend_;
  Owned<cublasLtMatrixLayout_t> result_;
  Owned<cublasLtMatmulDesc_t> matmul_{nullptr, cublasLtMatmulDescDestroy};
  cublasLtMatmulAlgo_t algorithm_{};
};

Blas::Blas() {
  check(cudaMalloc(&workspace_, kWorkspaceBytes), "making room for cuBLASLt");
  const cublasStatus_t status = cublasLtCreate(&handle_);
  if (status != CUBLAS_STATUS_SUCCESS) cudaFree(workspace_);
  check_blas(status, "starting");
}

Blas::~Blas() {
  cublasLtDestroy(handle_);
  cudaFree(workspace_);
}

void Blas::multiply(const Gemm& gemm, cudaStream_t stream) {
  Shape shape{gemm.m,
              gemm.n,
              gemm.k,
              gemm.a_transposed ? 1 : 0,
              gemm.b_transposed ? 1 : 0,
              blas_type(gemm.a.dtype),
              blas_type(gemm.result.dtype)};
  size_t place = 7;
  for (const Rows* matrix : {&gemm.a, &gemm.b, &addend_of(gemm), &gemm.result}) {
    shape.at(place++) = matrix->stride;
    shape.at(place++) = alignment_of(*matrix);
  }
  auto plan = plans_.find(shape);
  if (plan == plans_.end()) {
    // In training, every micro-batch may have another number of tokens.
    constexpr size_t kMaxPlans = 8192;
    if (plans_.size() == kMaxPlans) plans_.clear();
    plan = plans_.emplace(shape, std::make_unique<Plan>(handle_, gemm)).first;
  }
  plan->second->run(handle_, gemm, workspace_, stream);
}

}  // namespace kbit::cuda
