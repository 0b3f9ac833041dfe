#include "train/data/row_selection.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <string_view>
#include <unordered_set>

#include "base/error.h"
#include "base/random.h"
#include "base/strings.h"

namespace kbit::train {
namespace {

// Each use has a hash of its own, so that none favours the rows that another picks. Stored splits
// depend on these values.
constexpr std::uint64_t kSourceSampleStream = 1;
constexpr std::uint64_t kRunSampleStream = 2;
constexpr std::uint64_t kWeightStream = 3;

/// Returns nothing if `bound` is malformed.
std::optional<std::int64_t> resolve_bound(std::string_view bound, std::int64_t rows,
                                          std::int64_t if_empty) {
  bound = trim(bound);
  if (bound.empty()) return if_empty;
  const bool is_percent = bound.ends_with('%');
  std::optional<std::int64_t> row =
      to_number<std::int64_t>(bound.substr(0, bound.size() - (is_percent ? 1 : 0)));
  if (!row || (is_percent && (*row < -100 || *row > 100))) return {};
  // `datasets` rounds half to even.
  if (is_percent) row = std::llrint(static_cast<double>(*row * rows) / 100);
  return std::clamp<std::int64_t>(*row < 0 ? rows + *row : *row, 0, rows);
}

}  // namespace

std::pair<std::int64_t, std::int64_t> resolve_slice(const std::string& slice, std::int64_t rows) {
  if (slice.empty()) return {0, rows};
  const size_t colon = slice.find(':');
  if (colon != std::string::npos && slice.ends_with(']')) {
    const std::string_view text = slice;
    const auto begin = resolve_bound(text.substr(1, colon - 1), rows, 0);
    const auto end = resolve_bound(text.substr(colon + 1, text.size() - colon - 2), rows, rows);
    if (begin && end) return {*begin, *end};
  }
  throw error("the split ends in '{}', which is no slice", slice)
      .cure("write one such as train[:500], train[:20%] or train[100:200]");
}

RowSelection::RowSelection(std::span<const DataFile> files, ScannedRows rows, std::uint64_t seed)
    : keys_(std::move(rows.keys)),
      selected_(keys_.size(), true),
      seed_(seed),
      contents_(std::move(rows.contents)) {
  for (size_t i = 0; i < files.size(); ++i) {
    const std::int64_t begin = ranges_.empty() ? 0 : ranges_.back().end;
    if (i == 0 || files[i].source_index != files[i - 1].source_index)
      ranges_.push_back({&files[i].source, begin, begin});
    ranges_.back().end += rows.file_rows[i];
  }
}

void RowSelection::apply_sources(std::vector<std::string>& notices) {
  for (const Range& range : ranges_) {
    const DatasetSource& source = *range.source;
    const std::int64_t rows = range.end - range.begin;
    const auto [first, end] = resolve_slice(source.split, rows);
    if (first >= end) {
      throw error("the slice {} has none of the {} of {}", source.split, counted(rows, "row"),
                  source.path)
          .cure("give a wider one");
    }
    for (std::int64_t row = 0; row < rows; ++row) {
      if (row < first || row >= end) drop(range.begin + row);
    }
    sample(range, source.max_samples, notices);
  }
  drop_duplicates(notices);
}

void RowSelection::drop_duplicates(std::vector<std::string>& notices) {
  std::unordered_set<std::uint64_t> seen;
  std::int64_t duplicates = 0;
  for (const auto& [row, content] : contents_) {
    if (!selected_[row] || seen.insert(content).second) continue;
    ++duplicates;
    drop(row);
  }
  if (duplicates > 0)
    notices.push_back(fmt::format("left out {}", counted(duplicates, "duplicate row")));
}

void RowSelection::sample(std::int64_t count, std::vector<std::string>& notices) {
  sample({nullptr, 0, std::ssize(keys_)}, count, notices);
}

void RowSelection::sample(const Range& range, std::int64_t count,
                          std::vector<std::string>& notices) {
  if (count == 0) return;
  const std::vector<std::int64_t> order = ranked(
      range.begin, range.end, range.source != nullptr ? kSourceSampleStream : kRunSampleStream);
  if (std::ssize(order) <= count) return;
  for (const std::int64_t row : std::span(order).subspan(count)) drop(row);
  // Unusable rows would count against the small sample in the drop report.
  std::int64_t unusable = 0;
  for (std::int64_t row = range.begin; row < range.end; ++row) {
    if (!selected_[row] || keys_[row]) continue;
    ++unusable;
    drop(row);
  }
  if (unusable == 0) return;
  notices.push_back(fmt::format("the sample of {} leaves out {} that cannot be used",
                                range.source != nullptr ? range.source->path : "the data",
                                counted(unusable, "row")));
}

void RowSelection::keep(const std::vector<bool>& mask) {
  for (std::int64_t row = 0; row < std::ssize(keys_); ++row) {
    if (!mask.at(row)) drop(row);
  }
}

std::vector<int> RowSelection::copies(const std::vector<bool>& held_out) const {
  std::vector<int> counts(selected_.begin(), selected_.end());
  for (const Range& range : ranges_) {
    const double weight = range.source->weight;
    if (weight == 1) continue;
    std::vector<std::int64_t> order = ranked(range.begin, range.end, kWeightStream);
    std::erase_if(order, [&](std::int64_t row) { return held_out[row]; });
    const std::int64_t rows = std::ssize(order);
    const auto total = std::max<std::int64_t>(1, std::llround(weight * static_cast<double>(rows)));
    for (std::int64_t rank = 0; rank < rows; ++rank)
      counts[order[rank]] = static_cast<int>(total / rows + (rank < total % rows ? 1 : 0));
  }
  return counts;
}

std::vector<std::int64_t> RowSelection::ranked(std::int64_t begin, std::int64_t end,
                                               std::uint64_t stream) const {
  std::vector<std::int64_t> order;
  for (std::int64_t row = begin; row < end; ++row) {
    if (keys_[row]) order.push_back(row);
  }
  const std::uint64_t salt = mix_bits(mix_bits(seed_) + stream);
  std::ranges::sort(order, {}, [&](std::int64_t row) {
    return std::pair(mix_bits(keys_[row]->whole ^ salt), row);
  });
  return order;
}

void RowSelection::drop(std::int64_t row) {
  selected_[row] = false;
  keys_[row].reset();
}

}  // namespace kbit::train
