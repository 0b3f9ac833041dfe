#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "formats/safetensors.h"

namespace kbit {

using TensorIndex = std::map<std::string, StoredTensor>;

/// Hands out a checkpoint's tensors with their type and shape checked, and records which were used.
class TensorClaims {
 public:
  explicit TensorClaims(const TensorIndex& tensors) : tensors_(tensors) {}

  bool has(const std::string& name) const { return tensors_.contains(name); }

  /// Claims a tensor of any type and shape.
  const StoredTensor& claim(const std::string& name);
  const StoredTensor& claim(const std::string& name, DType dtype,
                            const std::vector<std::int64_t>& shape);
  /// Claims a tensor of any floating-point type that weights can have.
  const StoredTensor& claim_weight(const std::string& name, const std::vector<std::int64_t>& shape);

  std::vector<std::string> unclaimed() const;

 private:
  const TensorIndex& tensors_;
  std::set<std::string> claimed_;
};

/// Whether two tensors of weights hold the same values, whatever their types.
bool have_same_values(const StoredTensor& first, const StoredTensor& second);

}  // namespace kbit
