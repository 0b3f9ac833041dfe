#include "train/objectives/data_source.h"

#include <numeric>

namespace kbit::train {

BatchIndices whole_batch(size_t count) {
  BatchIndices all(count);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

std::vector<Group> groups_of_data(const Dataset& data, const BatchIndices& indices) {
  const int size = group_size(data.kind);
  std::vector<Group> groups;
  groups.reserve(indices.size());
  for (const std::int64_t index : indices) {
    Group& group = groups.emplace_back();
    for (std::int64_t i = index * size; i < (index + 1) * size; ++i)
      group.push_back({&data.examples[i], data.labels.empty() ? 0.0F : data.labels[i]});
    if (!data.margins.empty()) group.front().label = data.margins[index];
  }
  return groups;
}

Step DataSource::step(std::int64_t index) {
  return make_step(plan_.data.train, plan_.batches.step(index));
}

Step DataSource::held_out(std::int64_t /*steps*/) {
  const Dataset& data = plan_.data.held_out;
  const BatchIndices all = whole_batch(data.examples.size() / group_size(data.kind));
  return make_step(data, {&all, 1});
}

Step DataSource::make_step(const Dataset& data, std::span<const BatchIndices> batches) {
  Step made;
  for (const BatchIndices& indices : batches) {
    made.batches.push_back(
        {groups_of_data(data, indices), static_cast<double>(indices.size() * batches.size())});
  }
  return made;
}

}  // namespace kbit::train
