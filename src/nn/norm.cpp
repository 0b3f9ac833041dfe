#include "nn/norm.h"

#include <vector>

namespace kbit {

Normalization::Normalization(const DecoderSpec& spec, const Parameters& parameters, ModuleId id)
    : id_(id), weight_offset_(spec.norm.weight_offset) {
  if (parameters.norms.contains(id)) norm_ = parameters.norms.at(id);
}

Norm Normalization::unweighted() const {
  const auto all = [&](float value) {
    return norm_.weight.backend().upload(std::vector<float>(norm_.weight.cols(), value));
  };
  return {all(1), norm_.epsilon, norm_.bias ? all(0) : Tensor()};
}

Value Normalization::weight(const Mode& mode) const {
  const ModuleAdapter* own = mode.adapter_of(id_);
  if (own == nullptr || !own->weight) return {norm_.weight};
  return ops::scale_add(mode.tape, {unweighted().weight}, weight_offset_, own->weight);
}

Value Normalization::operator()(const Value& x, const Mode& mode) const {
  if (!mode.segments.empty() && is_adapted(mode)) {
    return mode.per_segment([&](const AdapterSegment& segment, const Mode& own) {
      return (*this)(rows_of(x, segment), own);
    });
  }
  const ModuleAdapter* own = mode.adapter_of(id_);
  if (own == nullptr) return ops::normalize(mode.tape, x, norm_);
  const Value scaled =
      ops::scale_columns(mode.tape, ops::normalize(mode.tape, x, unweighted()), weight(mode));
  return norm_.bias
             ? ops::scale_add(mode.tape, scaled, 1, own->bias ? own->bias : Value{norm_.bias})
             : scaled;
}

}  // namespace kbit
