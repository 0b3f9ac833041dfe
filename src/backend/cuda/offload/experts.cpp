// The grouped matmul of offloaded experts. A large batch streams them in chunks, since a layer's
// experts may not fit the GPU once they are dequantized.
#include <algorithm>
#include <utility>

#include "backend/cuda/offload/offload_backend.h"
#include "base/error.h"

namespace kbit::cuda {

std::int64_t OffloadBackend::experts_in_chunk(std::int64_t weights) const {
  // An upload of this size takes about a millisecond, which hides the launches of a chunk.
  constexpr std::uint64_t kChunkWeights = 1 << 26;
  const auto limit =
      static_cast<std::int64_t>(std::min(kChunkWeights, properties().total_bytes / 128));
  return std::max<std::int64_t>(1, limit / weights);
}

void OffloadBackend::for_each_chunk(const Tensor& choices,
                                    std::span<const std::vector<Weights>> groups,
                                    std::int64_t input_rows,
                                    const std::function<void(const ExpertChunk&)>& visit) {
  const std::vector<std::int32_t> chosen = download<std::int32_t>(choices);
  const std::int64_t count = std::ssize(chosen);
  if (count == 0) return;
  std::vector<std::vector<std::int32_t>> entries_of(groups.size());
  for (std::int32_t entry = 0; entry < count; ++entry) entries_of[chosen[entry]].push_back(entry);
  std::vector<int> used;
  for (int expert = 0; expert < std::ssize(groups); ++expert) {
    if (!entries_of[expert].empty()) used.push_back(expert);
  }

  std::int64_t weights = 0;
  for (const Weights& part : groups[0]) weights += part.matrix->rows() * part.matrix->cols();
  const std::int64_t size = experts_in_chunk(weights);
  const auto experts_from = [&](std::int64_t first) {
    return std::span<const int>(used).subspan(first, std::min(size, std::ssize(used) - first));
  };
  const auto send_from = [&](std::int64_t first) {
    std::vector<Weights> all;
    for (const int expert : experts_from(first))
      all.insert(all.end(), groups[expert].begin(), groups[expert].end());
    return streamer().send(std::move(all));
  };
  WeightStreamer::Transfer next = send_from(0);

  // The three columns of all chunks, one after the other, with the entries sorted by expert.
  std::vector<std::int32_t> columns(3 * count);
  for (std::int64_t i = 0, place = 0; i < std::ssize(used); ++i) {
    for (const std::int32_t entry : entries_of[used[i]]) {
      columns[place] = entry;
      columns[count + place] = static_cast<std::int32_t>(entry * input_rows / count);
      columns[2 * count + place++] = static_cast<std::int32_t>(i % size);
    }
  }
  const Tensor sorted = temporary(DType::int32, 3 * count, 1);
  write(sorted, columns.data());

  for (std::int64_t first = 0, place = 0; first < std::ssize(used); first += size) {
    // The next chunk is sent first, because a visitor may wait for the GPU.
    WeightStreamer::Transfer current = std::exchange(next, {});
    if (first + size < std::ssize(used)) next = send_from(first + size);
    const std::vector<Weights> dense = streamer().receive(std::move(current));
    ExpertChunk chunk{experts_from(first)};
    std::int64_t rows = 0;
    auto part = dense.begin();
    for (const int expert : chunk.experts) {
      chunk.groups.emplace_back(part, part + std::ssize(groups[expert]));
      part += std::ssize(groups[expert]);
      rows += std::ssize(entries_of[expert]);
    }
    chunk.entries = sorted.slice(place, rows);
    chunk.input_rows = sorted.slice(count + place, rows);
    chunk.choices = sorted.slice(2 * count + place, rows);
    place += rows;
    visit(chunk);
  }
}

Tensor OffloadBackend::grouped_linear(const Tensor& x, const Tensor& choices,
                                      std::span<const std::vector<Weights>> groups,
                                      const LinearOptions& options) {
  if (!is_offloaded(groups[0])) return CudaBackend::grouped_linear(x, choices, groups, options);
  KBIT_CHECK(!options.residual);
  const std::int64_t rows = choices.rows() * choices.cols();
  const auto is_streamed = [&](const std::vector<Weights>& group) {
    return streams(group, rows / std::ssize(groups));
  };
  if (!std::ranges::all_of(groups, is_streamed)) {
    auto& own = as_offloaded(*groups[0][0].matrix).host_experts;
    while (own.size() < groups.size()) own.push_back(for_cpu(groups[own.size()]));
    return multiply_on_cpu(
        x, choices, options,
        [&](const Tensor& input, const Tensor& experts, const LinearOptions& steps) {
          return host().grouped_linear(input, experts, own, steps);
        });
  }
  Tensor y = temporary(DType::float32, rows, linear_width(x, groups[0], options));
  clear(y);
  for_each_chunk(choices, groups, x.rows(), [&](const ExpertChunk& chunk) {
    scatter_add_rows(CudaBackend::grouped_linear(gather_rows(x, chunk.input_rows), chunk.choices,
                                                 chunk.groups, options),
                     chunk.entries, y);
  });
  return y;
}

Tensor OffloadBackend::grouped_linear_backward(const Tensor& dy, const Tensor& choices,
                                               std::span<const std::vector<Weights>> groups,
                                               std::span<const GroupedLora> updates,
                                               const Tensor& x, std::int64_t input_rows) {
  if (!is_offloaded(groups[0]))
    return CudaBackend::grouped_linear_backward(dy, choices, groups, updates, x, input_rows);
  Tensor dx;
  if (input_rows != 0) {
    dx = temporary(DType::float32, input_rows, groups[0][0].matrix->cols());
    clear(dx);
  }
  for_each_chunk(choices, groups, x ? x.rows() : input_rows, [&](const ExpertChunk& chunk) {
    std::vector<std::vector<ExpertLora>> factors(updates.size());
    std::vector<GroupedLora> own_updates;
    own_updates.reserve(updates.size());
    for (size_t i = 0; i < updates.size(); ++i) {
      for (const int expert : chunk.experts) factors[i].push_back(updates[i].experts[expert]);
      own_updates.push_back({factors[i], updates[i].column});
    }
    const Tensor own_dx = CudaBackend::grouped_linear_backward(
        gather_rows(dy, chunk.entries), chunk.choices, chunk.groups, own_updates,
        x ? gather_rows(x, chunk.input_rows) : x, dx ? chunk.entries.rows() : 0);
    if (dx) scatter_add_rows(own_dx, chunk.input_rows, dx);
  });
  return dx;
}

}  // namespace kbit::cuda
