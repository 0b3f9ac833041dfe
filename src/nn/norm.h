#pragma once

#include "nn/mode.h"
#include "nn/parameters.h"

namespace kbit {

class Normalization {
 public:
  /// It is absent if the model has no such module.
  Normalization(const DecoderSpec& spec, const Parameters& parameters, ModuleId id);

  explicit operator bool() const { return static_cast<bool>(norm_.weight); }
  Value operator()(const Value& x, const Mode& mode) const;

  const Norm& frozen() const { return norm_; }
  bool is_adapted(const Mode& mode) const { return mode.adapts(id_); }
  /// An adapted norm is this one, with a weight of ones, times `weight`.
  Norm unweighted() const;
  Value weight(const Mode& mode) const;

 private:
  ModuleId id_;
  float weight_offset_;
  Norm norm_;
};

}  // namespace kbit
