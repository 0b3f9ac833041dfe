#pragma once

#include <array>
#include <optional>
#include <vector>

#include "nn/mode.h"
#include "nn/norm.h"
#include "nn/parameters.h"

namespace kbit {

/// One or more projections of the same input, however each is stored.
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

  /// Takes those of the `names` that the model has.
  Linear(const Parameters& parameters, std::initializer_list<ModuleName> names, int layer,
         int expert = -1);

  Value operator()(const Value& x, const Mode& mode, const Steps& steps) const;

  const std::vector<Weights>& frozen() const { return parts_; }
  /// `x` as those matrices take it.
  Value input_for_frozen(Tape& tape, const Value& x) const;
  bool is_adapted(const Mode& mode) const;

 private:
  /// Plain LoRA adds to the products of the whole group.
  struct PlainTerms {
    std::array<ops::LoraTerm, 3> terms;
    size_t count = 0;
    std::int64_t rank = 0;

    std::span<const ops::LoraTerm> all() const { return {terms.data(), count}; }
  };

  /// Nothing if the adapter does more than that.
  std::optional<PlainTerms> plain_terms(const Mode& mode) const;
  /// Sets `updates_`, unless some row's adapter is not packed.
  bool gather_updates(const Mode& mode, std::int64_t rows) const;
  Value products(const Value& x, const Mode& mode, const std::optional<PlainTerms>& plain) const;
  Value adapted_product(const Value& x, const Mode& mode, size_t first,
                        const ModuleAdapter& own) const;

  std::vector<ModuleId> ids_;
  std::vector<Weights> parts_;
  /// Null unless the matrix needs ops::with_shared_int8_scale.
  Group* scale_sharers_ = nullptr;
  /// Kept between passes, so that decoding allocates nothing.
  mutable std::vector<LoraSegment> updates_;
};

}  // namespace kbit
