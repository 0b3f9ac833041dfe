#include "train/untrained_tokens.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <unordered_map>

#include "base/strings.h"

namespace kbit::train {
namespace {

/// The distance is relative to a row's norm. Trained rows are several times as far apart.
constexpr double kNearDistance = 0.05;
/// The number of reserved tokens is limited, because each is compared with every row.
constexpr size_t kMaxReserved = 256;

double squared_length(std::span<const float> row) {
  return std::transform_reduce(row.begin(), row.end(), row.begin(), 0.0);
}

struct ReservedRow {
  /// Most rows are ruled out by their first few values.
  bool is_near(std::span<const float> other) const {
    double distance = 0;
    for (size_t i = 0; i < values.size() && distance <= limit; ++i)
      distance += (values[i] - other[i]) * (values[i] - other[i]);
    return distance <= limit;
  }

  TokenId id;
  std::vector<float> values;
  double limit;
};

}  // namespace

std::vector<TokenId> untrained_tokens(DequantizedRows& table, const ModuleSpec& shape,
                                      const std::set<TokenId>& ids,
                                      const std::set<TokenId>& reserved) {
  std::vector<float> row(shape.cols);
  std::vector<ReservedRow> compared;
  for (const TokenId id : ids) {
    if (!reserved.contains(id) || compared.size() == kMaxReserved) continue;
    table.move_to(id, 1);
    table.read(id, row);
    compared.push_back({id, row, kNearDistance * kNearDistance * squared_length(row)});
  }

  std::set<TokenId> untrained;
  std::vector<double> lengths(shape.rows);
  double mean = 0;
  std::vector<size_t> hashes(shape.rows);
  std::unordered_map<size_t, int> copies;
  const std::int64_t band = std::max<std::int64_t>(1, (1 << 20) / shape.cols);
  for (std::int64_t id = 0; id < shape.rows; ++id) {
    if (id % band == 0) table.move_to(id, std::min(band, shape.rows - id));
    table.read(id, row);
    lengths[id] = squared_length(row);
    if (std::isfinite(lengths[id])) mean += lengths[id] / static_cast<double>(shape.rows);
    hashes[id] = std::hash<std::string_view>()(as_chars(std::as_bytes(std::span(row))));
    ++copies[hashes[id]];
    for (const ReservedRow& own : compared) {
      if (own.id != id && own.is_near(row)) untrained.insert(own.id);
    }
  }
  for (const TokenId id : ids) {
    if (lengths[id] < 1e-4 * mean || copies[hashes[id]] > 1) untrained.insert(id);
  }
  return {untrained.begin(), untrained.end()};
}

}  // namespace kbit::train
