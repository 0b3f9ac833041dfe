// Streams the rows of files through a thread pool, a few megabytes at a time.
#pragma once

#include <cstdint>
#include <deque>
#include <exception>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "base/thread_pool.h"
#include "train/data/readers/rows.h"
#include "train/data/row_reader.h"

namespace kbit::train {

struct RowPlace {
  const DataFile* file;
  /// The reader with this file's options.
  const RowReader* reader;
  std::int64_t line;
  /// The row's index among the rows of all files, from 0.
  std::int64_t index;
};

/// Calls `work(place, row)` on any thread, and then `collect(place, outcome)` in file order. The
/// outcome is either the result or the Error that made the row bad. Returns the readers' notices.
template <class Work, class Collect>
std::vector<std::string> stream_rows(std::span<const DataFile> files, const DataOptions& options,
                                     ThreadPool& pool, const Work& work, const Collect& collect) {
  using Outcome = std::variant<std::invoke_result_t<Work, RowPlace, Json>, Error>;
  struct Slot {
    RowPlace place;
    Record record;
    std::optional<Outcome> outcome;
    std::exception_ptr failure;
  };
  std::vector<Slot> slots;
  size_t bytes = 0;
  const auto flush = [&] {
    pool.run(std::ssize(slots), [&](std::int64_t i, int) {
      Slot& slot = slots[i];
      try {
        slot.outcome = work(slot.place, std::move(slot.record).row(options.compat));
      } catch (const Error& fault) {
        slot.outcome = fault;
      } catch (...) {
        slot.failure = std::current_exception();
      }
    });
    for (Slot& slot : slots) {
      if (slot.failure) std::rethrow_exception(slot.failure);
      collect(slot.place, std::move(*slot.outcome));
    }
    slots.clear();
    bytes = 0;
  };

  std::vector<std::string> notices;
  std::int64_t index = 0;
  std::deque<RowReader> readers;
  for (const DataFile& file : files) {
    const RowReader& reader = readers.emplace_back(file.options_for(options));
    const std::int64_t first = index;
    const auto add = [&](Record record) {
      constexpr size_t kBytesForEachThread = 1 << 20;
      bytes += record.bytes + sizeof(Slot);
      slots.push_back({{&file, &reader, record.line, index++}, std::move(record)});
      if (bytes >= kBytesForEachThread * pool.size()) flush();
    };
    read_rows(file, reader.options(),
              {add, [&](std::string text) { notices.push_back(std::move(text)); }});
    if (index == first)
      throw error("{} has no rows", file.name()).cure("give a file that has some");
  }
  flush();
  return notices;
}

}  // namespace kbit::train
