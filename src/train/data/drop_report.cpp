#include "train/data/drop_report.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "base/message.h"
#include "base/strings.h"

namespace kbit::train {
namespace {

constexpr size_t kKindsListed = 5;

std::string place_of(const RowNote& row) {
  return fmt::format("line {} of {}", row.row, row.file);
}

}  // namespace

DropReport::DropReport(std::string name, const DataOptions& options)
    : name_(std::move(name)), options_(options) {}

void DropReport::keep(const RowPlace& place) {
  ++rows_;
  files_[place.file].has_kept = true;
}

void DropReport::keep_truncated(const RowPlace& place, std::int64_t tokens) {
  keep(place);
  truncated_.push_back(
      {place.file->name(), place.line, fmt::format("it has {} tokens or more", tokens)});
}

void DropReport::drop_as_bad(const RowPlace& place, const Error& fault) {
  ++bad_;
  drop(place, fault);
}

void DropReport::drop_as_skipped(const RowPlace& place, const std::string& reason) {
  drop(place, Error(reason, "give rows that are to be trained"), /*is_skipped=*/true);
}

void DropReport::drop_as_too_long(const RowPlace& place, std::int64_t prompt_tokens) {
  drop(place, error("the prompt has {} tokens, which leaves no room for the answer within "
                    "--max-length {}",
                    prompt_tokens, options_.max_length)
                  .cure("raise --max-length"));
}

void DropReport::drop_as_excessive(const RowPlace& place, std::int64_t tokens) {
  drop(place, error("the row has {} tokens or more, which is over --max-length {}", tokens,
                    options_.max_length)
                  .cure("raise --max-length"));
}

void DropReport::drop(const RowPlace& place, const Error& fault, bool is_skipped) {
  ++rows_;
  if (FileTally& file = files_[place.file]; !is_skipped && !file.fault)
    file = {file.has_kept, fault, place.line};
  std::string key = fault.cause();
  std::erase_if(key, [](char c) { return c >= '0' && c <= '9'; });
  Kind& kind = kinds_[key];
  if (kind.rows++ == 0) kind = {1, dropped_.size(), fault.cure(), is_skipped};
  dropped_.push_back({place.file->name(), place.line, fault.cause()});
}

std::vector<DropReport::Kind> DropReport::ranked_kinds() const {
  std::vector<Kind> kinds;
  kinds.reserve(kinds_.size());
  for (const auto& [key, kind] : kinds_) kinds.push_back(kind);
  std::ranges::sort(kinds, {}, [](const Kind& kind) {
    return std::tuple(kind.is_skipped, -kind.rows, kind.first);
  });
  return kinds;
}

std::string DropReport::listed_kinds() const {
  const std::vector<Kind> kinds = ranked_kinds();
  std::string lines;
  for (const Kind& kind : std::span(kinds).first(std::min(kinds.size(), kKindsListed))) {
    const RowNote& row = dropped_[kind.first];
    lines +=
        fmt::format("\n  {}{}: {}", place_of(row),
                    kind.rows > 1 ? fmt::format(" and {} more", kind.rows - 1) : "", row.reason);
  }
  if (kinds.size() > kKindsListed)
    lines += fmt::format("\n  and {}", counted(kinds.size() - kKindsListed, "other reason"));
  return lines;
}

void DropReport::abort_if_all_bad() const {
  constexpr std::int64_t kMaxLeadingBadRows = 10'000;
  if (bad_ == kMaxLeadingBadRows && bad_ == rows_) require_enough_rows();
}

void DropReport::require_enough_rows() const {
  // Unless the user sets a limit, up to four bad rows are always allowed.
  const double fraction =
      options_.max_bad_fraction.value_or(options_.compat == CompatVersion::v1 ? 0.1 : 0.01);
  const bool has_too_many = static_cast<double>(bad_) > fraction * static_cast<double>(rows_) &&
                            (options_.max_bad_fraction || bad_ > 4);
  const bool has_none_left = std::ssize(dropped_) == rows_;
  if (!has_too_many && !has_none_left) return;
  std::string cure = ranked_kinds().front().cure;
  if (cure.empty()) cure = "correct or remove such rows";
  if (!has_none_left) cure += spell_options(", or raise --max-bad-fraction to go on without them");
  const std::string limit =
      has_none_left ? "" : fmt::format(", which is over {:g}%", 100 * fraction);
  throw error("{} of {} cannot be used{}:{}", has_none_left ? rows_ : bad_,
              fmt::format("{} of the {}", counted(rows_, "row"), name_), limit, listed_kinds())
      .cure("{}", cure);
}

void DropReport::require_every_file() const {
  if (files_.size() < 2 || options_.compat == CompatVersion::v1) return;
  for (const auto& [file, tally] : files_) {
    if (tally.has_kept || !tally.fault) continue;
    throw error("no row of {} can be used; in line {}, {}", file->name(), tally.line,
                tally.fault->cause())
        .cure("{}, or leave that file out",
              tally.fault->cure().empty() ? "correct its rows" : tally.fault->cure());
  }
}

std::string DropReport::sentence(std::int64_t rows, std::string_view what) const {
  return fmt::format("{} of the {} {}", counted(rows, "row"), name_, what);
}

void DropReport::close(Dataset& dataset, std::vector<std::string>& notices) {
  if (!dropped_.empty()) {
    notices.push_back(format_message("dropped {} of {} of the {} (--dry-run --json lists them):{}",
                                     dropped_.size(), counted(rows_, "row"), name_,
                                     listed_kinds()));
  }
  if (!truncated_.empty()) {
    notices.push_back(sentence(std::ssize(truncated_),
                               format_message("had to be truncated to --max-length {}, first {}",
                                              options_.max_length, place_of(truncated_.front()))));
  }
  dataset.rows = rows_;
  dataset.dropped = std::move(dropped_);
  dataset.truncated = std::move(truncated_);
}

}  // namespace kbit::train
