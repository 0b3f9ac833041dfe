#pragma once

#include <initializer_list>
#include <vector>

#include "nn/mode.h"
#include "nn/norm.h"
#include "nn/parameters.h"
#include "ops/linear.h"

namespace kbit {

/// A linear layer: one or more projections of the same input, in any storage and with any adapters.
class Linear {
 public:
  /// As LinearOptions.
  struct Steps {
    const Normalization* norm = nullptr;
    Activation activation = Activation::none;
    bool gated = false;
    float softcap = 0;
    Value residual;
  };

  /// The projections are those of `names` that the model has.
  Linear(const Parameters& parameters, std::initializer_list<ModuleName> names, int layer,
         int expert = -1);

  Value operator()(const Value& x, const Mode& mode, const Steps& steps) const;

  const std::vector<Weights>& frozen() const { return group_.weights; }
  /// `x` as the frozen weights take it.
  Value input_for_frozen(Tape& tape, const Value& x) const { return group_.input_for(tape, x); }
  bool is_adapted(const Mode& mode) const;

 private:
  ops::LinearAdapter adapter_for(const AdapterSegment& segment, const Mode& mode,
                                 const Normalization* norm) const;

  std::vector<ModuleId> ids_;
  ops::LinearGroup group_;
  /// Scratch space that is kept between calls, so that a decode step allocates nothing.
  mutable std::vector<ops::LinearAdapter> adapters_;
};

}  // namespace kbit
