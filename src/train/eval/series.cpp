#include "train/eval/series.h"

#include <algorithm>
#include <map>

#include "base/json_numbers.h"
#include "base/random.h"
#include "train/data/split.h"

namespace kbit::train {
namespace {

/// Returns the rows of `series` in the order of `keys`, with an empty one for each that it lacks.
std::vector<RowSum> rows_by_key(const Series& series, std::span<const std::uint64_t> keys) {
  std::map<std::uint64_t, RowSum> known;
  for (size_t i = 0; i < series.keys.size(); ++i) known[series.keys[i]] = series.rows[i];
  std::vector<RowSum> rows;
  rows.reserve(keys.size());
  for (const std::uint64_t key : keys) rows.push_back(known[key]);
  return rows;
}

}  // namespace

std::vector<std::uint64_t> example_keys(const Dataset& data) {
  std::map<std::uint64_t, std::uint64_t> occurrences;
  std::vector<std::uint64_t> keys;
  for (size_t i = 0; i < data.examples.size(); ++i) {
    std::uint64_t hash = 0;
    if (!data.prompts.empty()) {
      const PromptRow& row = data.prompts[i];
      hash = hash_text(hash_text(0, dump_json(row.prompt)), dump_json(row.columns));
    }
    keys.push_back(mix_bits(hash + occurrences[hash]++));
  }
  return keys;
}

std::vector<Figure> figures_of(std::span<const Series> all, std::span<const Series> baseline) {
  std::vector<Figure> figures;
  for (const Series& series : all) {
    Figure& figure = figures.emplace_back(Figure{estimate_mean(series.rows), series.name});
    const auto other = std::ranges::find(baseline, series.name, &Series::name);
    if (other == baseline.end()) continue;
    figure.difference =
        estimate_difference(series.rows, rows_by_key(*other, series.keys), series.is_lower_better);
  }
  return figures;
}

}  // namespace kbit::train
