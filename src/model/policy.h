#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "kbit/model.h"
#include "nn/spec.h"

namespace kbit {

struct StorageChoice {
  Storage storage;
  std::string_view reason;
};

/// The loading options, checked and normalized once. It alone decides how a module is stored.
class Policy {
 public:
  explicit Policy(const LoadOptions& options);

  /// How linear layers are quantized, if they are.
  std::optional<Storage> quant() const { return quant_; }
  bool double_quant() const { return double_quant_; }
  /// The type that weights are cast to first, unless that is left to the checkpoint.
  std::optional<DType> dtype() const { return dtype_; }
  Compute compute() const { return compute_; }
  bool dummy_weights() const { return dummy_weights_; }

  /// `dtype` is the type that the weights were cast to.
  StorageChoice choose(const ModuleSpec& module, DType dtype) const;

 private:
  std::optional<Storage> quant_;
  bool double_quant_;
  std::optional<DType> dtype_;
  Compute compute_;
  bool dummy_weights_;
};

}  // namespace kbit
