#include "nn/norm.h"

namespace kbit {

Normalization::Normalization(const DecoderSpec& spec, const Parameters& parameters, ModuleId id)
    : id_(id), norm_{.weight_offset = spec.norm.weight_offset} {
  if (parameters.norms.contains(id)) norm_.frozen = parameters.norms.at(id);
}

Value Normalization::operator()(const Value& x, const Mode& mode) const {
  if (!mode.segments.empty() && is_adapted(mode)) {
    return mode.per_segment([&](const AdapterSegment& segment, const Mode& own) {
      return (*this)(rows_of(x, segment), own);
    });
  }
  return ops::normalize(mode.tape, x, norm_, mode.adapter_of(id_));
}

}  // namespace kbit
