#include "nn/norm.h"

#include <vector>

namespace kbit {

Normalization::Normalization(const DecoderSpec& spec, const Parameters& parameters, ModuleId id)
    : id_(id), norm_{.weight_offset = spec.norm.weight_offset_of(id.name)} {
  if (parameters.norms.contains(id)) norm_.frozen = parameters.norms.at(id);
}

Normalization::Normalization(Backend& backend, std::int64_t size, float epsilon, float gain)
    : id_{ModuleName::none},
      norm_{.frozen = {backend.upload(std::vector<float>(size, gain)), epsilon}} {}

Value Normalization::operator()(const Value& x, const Mode& mode) const {
  if (!*this) return x;
  if (!mode.segments.empty() && is_adapted(mode)) {
    return mode.per_segment([&](const AdapterSegment& segment, const Mode& own) {
      return (*this)(rows_of(x, segment), own);
    });
  }
  return ops::normalize(mode.tape, x, norm_, mode.adapter_of(id_));
}

}  // namespace kbit
