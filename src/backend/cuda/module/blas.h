// The GEMM, by cuBLASLt.
#pragma once

#include <array>
#include <map>
#include <memory>

#include <cublasLt.h>

#include "backend/cuda/device.h"

namespace kbit::cuda {

class Blas {
 public:
  Blas();
  Blas(const Blas&) = delete;
  Blas& operator=(const Blas&) = delete;
  ~Blas();

  void multiply(const Gemm& gemm, cudaStream_t stream);

 private:
  class Plan;
  /// All that the choice of an algorithm depends on.
  using Shape = std::array<std::int64_t, 15>;

  cublasLtHandle_t handle_ = nullptr;
  void* workspace_ = nullptr;
  std::map<Shape, std::unique_ptr<Plan>> plans_;
};

}  // namespace kbit::cuda
