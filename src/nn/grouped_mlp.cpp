#include "nn/grouped_mlp.h"

#include <algorithm>
#include <cstdint>
#include <utility>

namespace kbit {

GroupedMlp::GroupedMlp(std::vector<Linear> up, std::vector<Linear> down, Activation activation,
                       bool gated)
    : up_(std::move(up)), down_(std::move(down)), activation_(activation), gated_(gated) {
  for (size_t expert = 0; expert < up_.size(); ++expert) {
    up_groups_.push_back(up_[expert].frozen());
    down_groups_.push_back(down_[expert].frozen());
    have_same_shapes_ &=
        down_groups_[expert][0].matrix->cols() == down_groups_[0][0].matrix->cols();
  }
}

bool GroupedMlp::is_adapted(const Mode& mode) const {
  if (mode.adapter == nullptr && mode.segments.empty()) return false;
  const auto adapted = [&](const Linear& linear) { return linear.is_adapted(mode); };
  return std::ranges::any_of(up_, adapted) || std::ranges::any_of(down_, adapted);
}

Value GroupedMlp::operator()(const Value& x, const Tensor& experts, const Mode& mode) const {
  Backend& backend = experts.backend();
  if (x.data.rows() == 0)
    return {backend.temporary(DType::float32, 0, down_groups_[0][0].matrix->rows())};
  const bool has_adapter = is_adapted(mode);
  if (has_adapter && !mode.segments.empty()) {
    return mode.per_segment([&](const AdapterSegment& segment, const Mode& own) {
      return (*this)(rows_of(x, segment), experts.slice(segment.first_row, segment.rows), own);
    });
  }
  if (has_adapter || mode.tape.needs_grad(x) || !have_same_shapes_ || mode.observer != nullptr)
    return expert_by_expert(x, experts, mode);

  const Value hidden{backend.grouped_linear(x.data, experts, up_groups_,
                                            {.activation = activation_, .gated = gated_})};
  return {backend.grouped_linear(down_[0].input_for_frozen(mode.tape, hidden).data, experts,
                                 down_groups_, {})};
}

Value GroupedMlp::expert_by_expert(const Value& x, const Tensor& experts, const Mode& mode) const {
  Backend& backend = experts.backend();
  const std::vector<std::int32_t> choices = backend.download<std::int32_t>(experts);
  std::vector<std::vector<std::int32_t>> entries(up_.size());
  for (int entry = 0; entry < std::ssize(choices); ++entry)
    entries[choices[entry]].push_back(entry);

  std::vector<Value> outputs;
  // The outputs are sorted by expert. This is each entry's row among them.
  std::vector<std::int32_t> sorted_rows(choices.size());
  int next_row = 0;
  for (size_t expert = 0; expert < entries.size(); ++expert) {
    if (entries[expert].empty()) continue;
    std::vector<std::int32_t> tokens;
    for (const std::int32_t entry : entries[expert]) {
      tokens.push_back(entry / static_cast<int>(experts.cols()));
      sorted_rows[entry] = next_row++;
    }
    const Value rows = ops::gather_rows(mode.tape, x, backend.upload(tokens));
    const Value hidden = up_[expert](rows, mode, {.activation = activation_, .gated = gated_});
    outputs.push_back(down_[expert](hidden, mode, {}));
  }
  return ops::gather_rows(mode.tape, ops::concat_rows(mode.tape, outputs),
                          backend.upload(sorted_rows));
}

}  // namespace kbit
