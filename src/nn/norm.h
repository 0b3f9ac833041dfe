#pragma once

#include "nn/mode.h"
#include "nn/parameters.h"

namespace kbit {

/// An RMSNorm or a LayerNorm, with whatever the adapter changes in it.
class Normalization {
 public:
  /// If the model has no such module, the norm converts to false and changes nothing.
  Normalization(const DecoderSpec& spec, const Parameters& parameters, ModuleId id);
  /// An RMSNorm of `size` values that has no stored weight, and multiplies by a constant `gain`.
  Normalization(Backend& backend, std::int64_t size, float epsilon, float gain = 1);

  explicit operator bool() const { return static_cast<bool>(frozen().weight); }
  Value operator()(const Value& x, const Mode& mode) const;

  const Norm& frozen() const { return norm_.frozen; }
  bool is_adapted(const Mode& mode) const { return mode.adapts(id_); }
  /// These two are as in ops::AdaptableNorm.
  Norm unweighted() const { return norm_.unweighted(); }
  Value weight(const Mode& mode) const { return norm_.weight(mode.tape, mode.adapter_of(id_)); }

 private:
  friend class Linear;

  ModuleId id_;
  ops::AdaptableNorm norm_;
};

}  // namespace kbit
