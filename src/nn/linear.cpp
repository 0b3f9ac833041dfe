#include "nn/linear.h"

#include <algorithm>

#include "base/error.h"
#include "base/random.h"

namespace kbit {
namespace {

/// Stored runs resume with these masks, so the formula must not change.
std::uint64_t dropout_key(std::uint64_t seed, const Lora& lora, ModuleId id) {
  std::uint64_t key = lora.dropout_stream != 0 ? mix_bits(seed) + lora.dropout_stream : seed;
  for (const int part : {static_cast<int>(id.name), id.layer, id.expert})
    key = mix_bits(key + static_cast<std::uint64_t>(part));
  return key;
}

}  // namespace

Linear::Linear(const Parameters& parameters, std::initializer_list<ModuleName> names, int layer,
               int expert) {
  KBIT_CHECK(names.size() <= ops::kMaxProjections);
  for (const ModuleName name : names) {
    const auto found = parameters.matrices.find({name, layer, expert});
    if (found == parameters.matrices.end()) continue;
    ids_.push_back(found->first);
    group_.weights.push_back(found->second);
    if (found->second.matrix->format().is_llm_int8())
      group_.int8_ranks = parameters.row_parallel_ranks(found->first);
  }
}

bool Linear::is_adapted(const Mode& mode) const {
  return std::ranges::any_of(ids_, [&](ModuleId id) { return mode.adapts(id); });
}

ops::LinearAdapter Linear::adapter_for(const AdapterSegment& segment, const Mode& mode,
                                       const Normalization* norm) const {
  const Mode own{mode.tape, segment.adapter};
  ops::LinearAdapter adapter{segment.first_row, segment.rows,
                             norm != nullptr ? own.adapter_of(norm->id_) : nullptr};
  for (size_t i = 0; i < ids_.size(); ++i) {
    const ModuleAdapter* module = own.adapter_of(ids_[i]);
    adapter.projections[i] = module;
    if (module != nullptr && module->lora && mode.dropout_seed)
      adapter.dropout_keys[i] = dropout_key(*mode.dropout_seed, *module->lora, ids_[i]);
  }
  return adapter;
}

Value Linear::operator()(const Value& x, const Mode& mode, const Steps& steps) const {
  const Normalization* norm = steps.norm != nullptr && *steps.norm ? steps.norm : nullptr;
  if (mode.observer != nullptr)
    (*mode.observer)(ids_[0], norm != nullptr ? (*norm)(x, mode).data : x.data);
  const AdapterSegment all{mode.adapter, 0, x.data.rows()};
  adapters_.clear();
  for (const AdapterSegment& segment : mode.segments.empty() ? std::span(&all, 1) : mode.segments)
    adapters_.push_back(adapter_for(segment, mode, norm));
  return ops::linear(mode.tape, x, group_,
                     {norm != nullptr ? &norm->norm_ : nullptr, steps.activation, steps.gated,
                      steps.softcap, steps.residual},
                     adapters_);
}

}  // namespace kbit
