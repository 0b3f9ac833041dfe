#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "options/option.h"

namespace kbit::options {

/// Collects the values that a front end was given, checks them against each other, and stores them
/// in the fields that a table is bound to.
class Reader {
 public:
  explicit Reader(Table table);
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;

  struct Match {
    const Option* option;
    /// Whether the name was a flag's with `no-` before it.
    bool negated = false;
  };
  struct Assignment {
    const Option* option;
    Given given;
  };

  const Table& table() const { return table_; }
  /// Returns the rows of all groups.
  std::span<const Option* const> rows() const { return rows_; }
  std::span<const Assignment> assignments() const { return assignments_; }

  /// Looks up a name with its dashes. Hyphens and underscores are alike.
  std::optional<Match> find(std::string_view spelling) const;
  /// Returns the name that `spelling` is most likely a misspelling of, if any is close.
  std::optional<std::string> suggest(std::string_view spelling) const;

  /// Records one value. It is dropped if a source that was read earlier has set the option.
  void assign(Match match, Given given);
  /// Records an entry of a config file or a Python keyword. No `values` stands for null.
  void assign_entry(Match match, std::string_view key, std::span<const std::string> values,
                    const Given& origin);
  /// Stores all recorded values in their fields. If `mistakes` is given, the bad values of a config
  /// file are added to it and not thrown, and the fields are valid only if it stays empty.
  void store(std::vector<UsageError>* mistakes = nullptr);

  /// Returns the first value that the option of this name was given, or null.
  const Given* given(std::string_view name) const;
  /// Returns the given options that have no effect, because one that they need was not given.
  std::vector<Assignment> unmet_needs() const;
  /// If the option was given, logs a note that it has no effect `when`.
  void note_unused(std::string_view name, std::string_view when) const;
  void note_unused(const Group& group, std::string_view when) const;

 private:
  Table table_;
  std::vector<const Option*> rows_;
  std::vector<Assignment> assignments_;
  /// The nulls that stand for a value. They apply only if nothing else sets their option.
  std::vector<Assignment> nulls_;
};

}  // namespace kbit::options
