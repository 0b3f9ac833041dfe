#pragma once

#include "nn/mode.h"
#include "nn/parameters.h"

namespace kbit {

/// An RMSNorm or a LayerNorm, with whatever the adapter changes in it.
class Normalization {
 public:
  /// The norm converts to false if the model has no such module.
  Normalization(const DecoderSpec& spec, const Parameters& parameters, ModuleId id);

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
