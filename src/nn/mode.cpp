#include "nn/mode.h"

#include <algorithm>

namespace kbit {

const ModuleAdapter* Mode::adapter_of(ModuleId module) const {
  if (adapter == nullptr) return nullptr;
  const auto found = adapter->find(module);
  return found != adapter->end() ? &found->second : nullptr;
}

Mode Mode::of(Tape& tape, std::span<const AdapterSegment> segments,
              std::optional<std::uint64_t> dropout_seed) {
  if (segments.size() > 1) return {.tape = tape, .segments = segments};
  return {tape, segments.empty() ? nullptr : segments[0].adapter, dropout_seed};
}

bool Mode::adapts(ModuleId module) const {
  return adapter_of(module) != nullptr ||
         std::ranges::any_of(segments, [&](const AdapterSegment& segment) {
           return segment.adapter != nullptr && segment.adapter->contains(module);
         });
}

}  // namespace kbit
