#include "nn/output_rows.h"

#include <algorithm>
#include <cstdint>
#include <vector>

namespace kbit {

BatchLayout layout_of_outputs(const Batch& batch) {
  Backend& backend = batch.ids.backend();
  const auto outputs = backend.download<std::int32_t>(batch.outputs);
  const auto of_outputs = [&](const Tensor& column) {
    const auto all = backend.on_host<std::int32_t>(column);
    const auto own =
        backend.on_host<std::int32_t>(backend.temporary(DType::int32, std::ssize(outputs), 1));
    std::ranges::transform(outputs, own[0], [&](std::int32_t row) { return *all[row]; });
    return own.commit();
  };

  std::vector<SequenceRows> runs;
  for (const SequenceRows& sequence : backend.download<SequenceRows>(batch.layout.sequences)) {
    const auto first = std::ranges::lower_bound(outputs, sequence.first_row);
    const auto end = std::ranges::lower_bound(outputs, sequence.first_row + sequence.rows);
    for (auto row = first; row != end; ++row) {
      if (row == first || *row != row[-1] + 1)
        runs.push_back({static_cast<std::int32_t>(row - outputs.begin()), 0, sequence.table_start});
      ++runs.back().rows;
    }
  }

  BatchLayout layout = batch.layout;
  layout.positions = of_outputs(layout.positions);
  layout.lengths = of_outputs(layout.lengths);
  layout.sequences = backend.temporary(DType::int32, std::ssize(runs), layout.sequences.cols());
  backend.write(layout.sequences, runs.data());
  return layout;
}

}  // namespace kbit
