// The arguments of the kernels in elementwise.cu: copies, dropout, embedding lookup and
// activations, on row-major matrices. Unless noted, each takes a thread for every eight values of
// its result.
#pragma once

#include "backend/activation.h"
#include "backend/cuda/rows.h"

namespace kbit::cuda {

/// to = from * factor * row_factors[row] * times + plus. All but `to` may be absent.
struct Combine {
  Rows from;
  Rows to;
  int rows = 0;
  int cols = 0;
  /// The number of zeros that follow each row of `to`.
  int padding = 0;
  float factor = 1;
  const float* row_factors = nullptr;
  Rows times;
  Rows plus;
  bool is_from_transposed = false;
};

/// Grid: that of the largest job, by jobs.
struct CombineMany {
  static constexpr int kMaxJobs = 6;
  Combine jobs[kMaxJobs];
};

/// to = dropout(from) + plus, with the same mask as on the CPU.
struct Dropout {
  Rows from;
  Rows to;
  Rows plus;
  int rows;
  int cols;
  float rate;
  std::uint64_t key;
};

struct GatherRows {
  Rows table;
  const std::int32_t* indices;
  Rows to;
  int rows;
  int cols;
};

/// Grid: a block for each row of `from`. Repeated indices add up in order.
struct ScatterAddRows {
  Rows from;
  const std::int32_t* indices;
  Rows table;
  int rows;
  int cols;
};

/// softcap(activation(y) [* up]) [+ residual], as in LinearOptions.
struct Epilogue {
  Activation activation = Activation::none;
  bool gated = false;
  float softcap = 0;
  Rows residual;
};

struct Activate {
  Rows products;
  Rows to;
  int rows;
  int cols;
  Epilogue steps;
};

/// Grid: by the vectors of `dy`.
struct ActivateBackward {
  Rows products;
  Rows dy;
  Rows to;
  int rows;
  int cols;
  Epilogue steps;
};

/// Grid: a thread for each 16 bytes.
struct Clear {
  std::byte* memory;
  std::int64_t bytes;
};

struct HostCopy {
  std::byte* target;
  const std::byte* source;
  std::int64_t bytes;
};

/// Runs copies from pinned host memory, which also holds their list. Grid: a block for each copy.
struct CopyFromHost {
  const HostCopy* copies;
};

}  // namespace kbit::cuda
