#include "train/objectives/data_source.h"

#include <numeric>

namespace kbit::train {

BatchIndices whole_batch(size_t count) {
  BatchIndices all(count);
  std::iota(all.begin(), all.end(), 0);
  return all;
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
  const int size = group_size(data.kind);
  Step made;
  for (const BatchIndices& indices : batches) {
    GroupBatch& batch = made.batches.emplace_back();
    batch.divisor = static_cast<double>(indices.size() * batches.size());
    for (const std::int64_t index : indices) {
      Group& group = batch.groups.emplace_back();
      for (std::int64_t i = index * size; i < (index + 1) * size; ++i)
        group.push_back({&data.examples[i], data.labels.empty() ? 0.0F : data.labels[i]});
    }
  }
  return made;
}

}  // namespace kbit::train
