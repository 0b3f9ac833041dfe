#pragma once

#include <span>

#include "backend/ops/tensor.h"
#include "backend/sampling.h"

namespace kbit {

class SamplingOps : public virtual TensorOps {
 public:
  /// Samples one token id for each row of `logits`, which it may overwrite.
  virtual Tensor sample(const Tensor& logits, std::span<const SampleRequest> requests);
};

}  // namespace kbit
