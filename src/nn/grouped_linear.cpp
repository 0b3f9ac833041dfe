#include "nn/grouped_linear.h"

#include <cstdint>

#include "ops/moe.h"

namespace kbit {

GroupedLinear::GroupedLinear(const BuildContext& context, std::initializer_list<ModuleName> names,
                             int experts) {
  for (const ModuleName name : names) {
    const ModuleId id{name, context.layer, 0};
    if (context.parameters.matrices.contains(id)) ids_.push_back(id);
  }
  for (int expert = 0; expert < experts; ++expert) {
    experts_.push_back(context.linear(names, expert));
    groups_.push_back(experts_.back().frozen());
    have_same_shapes_ &= groups_.back()[0].matrix->cols() == groups_[0][0].matrix->cols();
  }
}

std::optional<GroupedLinear::Updates> GroupedLinear::updates_of(const Adapter* adapter,
                                                                const Mode& mode) const {
  Updates updates;
  std::int64_t column = 0;
  for (size_t i = 0; adapter != nullptr && i < ids_.size(); ++i) {
    const auto first = adapter->lower_bound(ids_[i]);
    if (first != adapter->end() && first->first.name == ids_[i].name &&
        first->first.layer == ids_[i].layer) {
      const ModuleAdapter& module = first->second;
      if (module.all_experts.empty() || (mode.dropout_seed && module.lora->dropout != 0))
        return std::nullopt;
      updates.terms[updates.count++] = {module.all_experts, column};
    }
    column += groups_[0][i].matrix->rows();
  }
  return updates;
}

Value GroupedLinear::operator()(const Value& x, const Tensor& choices, const Mode& mode,
                                Activation activation, bool gated) const {
  Backend& backend = choices.backend();
  const LinearOptions options{.activation = activation, .gated = gated};
  if (x.data.rows() == 0)
    return {backend.temporary(DType::float32, 0, groups_[0][0].matrix->rows())};
  const auto segment_rows = [&](const Value& all, const AdapterSegment& segment) {
    const std::int64_t rows_per_token = all.data.rows() / choices.rows();
    return all.data.slice(segment.first_row * rows_per_token, segment.rows * rows_per_token);
  };

  const std::optional<Updates> updates = updates_of(mode.adapter, mode);
  bool is_grouped = updates && have_same_shapes_ && mode.observer == nullptr;
  bool is_adapted = updates && updates->count != 0;
  segment_updates_.clear();
  for (const AdapterSegment& segment : mode.segments) {
    const std::optional<Updates> own = updates_of(segment.adapter, mode);
    is_grouped = is_grouped && own;
    is_adapted = is_adapted || (own && own->count != 0);
    if (own) segment_updates_.push_back(*own);
  }
  if (!is_grouped && mode.segments.empty())
    return expert_by_expert(x, choices, mode, {.activation = activation, .gated = gated});
  if (!is_grouped) {
    return mode.per_segment([&](const AdapterSegment& segment, const Mode& own) {
      return (*this)({segment_rows(x, segment)}, choices.slice(segment.first_row, segment.rows),
                     own, activation, gated);
    });
  }

  const Value input = experts_[0].input_for_frozen(mode.tape, x);
  if (!is_adapted && !mode.tape.needs_grad(x))
    return {backend.grouped_linear(input.data, choices, groups_, options)};
  const Value y = ops::grouped_linear(mode.tape, input, choices, groups_, updates->all());
  for (size_t i = 0; i < mode.segments.size(); ++i) {
    const AdapterSegment& segment = mode.segments[i];
    backend.add_grouped_lora(segment_rows(input, segment),
                             choices.slice(segment.first_row, segment.rows),
                             segment_updates_[i].all(), segment_rows(y, segment));
  }
  return ops::activate(mode.tape, y, options);
}

Value GroupedLinear::expert_by_expert(const Value& x, const Tensor& choices, const Mode& mode,
                                      const Linear::Steps& steps) const {
  Backend& backend = choices.backend();
  const std::vector<std::int32_t> chosen = backend.download<std::int32_t>(choices);
  const auto entries_per_row = static_cast<int>(std::ssize(chosen) / x.data.rows());
  std::vector<std::vector<std::int32_t>> entries(experts_.size());
  for (int entry = 0; entry < std::ssize(chosen); ++entry) entries[chosen[entry]].push_back(entry);

  std::vector<Value> outputs;
  // The outputs are sorted by expert. This is each entry's row among them.
  std::vector<std::int32_t> sorted_rows(chosen.size());
  int next_row = 0;
  for (size_t expert = 0; expert < entries.size(); ++expert) {
    if (entries[expert].empty()) continue;
    std::vector<std::int32_t> rows;
    for (const std::int32_t entry : entries[expert]) {
      rows.push_back(entry / entries_per_row);
      sorted_rows[entry] = next_row++;
    }
    outputs.push_back(
        experts_[expert](ops::gather_rows(mode.tape, x, backend.upload(rows)), mode, steps));
  }
  return ops::gather_rows(mode.tape, ops::concat_rows(mode.tape, outputs),
                          backend.upload(sorted_rows));
}

}  // namespace kbit
