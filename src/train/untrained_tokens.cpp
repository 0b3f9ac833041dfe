#include "train/untrained_tokens.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "model/sources.h"

namespace kbit::train {

std::vector<TokenId> untrained_tokens(const ModulePlan& embedding, const std::set<TokenId>& ids) {
  if (!embedding.weight || embedding.weight->bytes.empty()) return {};
  const std::int64_t rows = embedding.spec.rows;
  StoredSource table(*embedding.weight, DType::float32, rows, embedding.spec.cols);
  std::vector<float> row(table.cols());
  const auto length_of = [&](std::int64_t index) {
    convert(table.read(index, 1).data, DType::float32, row.data(), DType::float32, row.size());
    return std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 0.0));
  };

  constexpr std::int64_t kSamples = 16;
  double typical = 0;
  for (std::int64_t i = 0; i < kSamples; ++i) typical += length_of(i * rows / kSamples) / kSamples;
  std::vector<TokenId> untrained;
  std::ranges::copy_if(ids, std::back_inserter(untrained),
                       [&](TokenId id) { return id < rows && length_of(id) < typical / 100; });
  return untrained;
}

}  // namespace kbit::train
