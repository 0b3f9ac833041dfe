#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "kbit/tokenizer.h"

namespace kbit::train {

/// A span of trained tokens, and the prompt that precedes it.
struct Answer {
  std::span<const TokenId> prompt;
  std::span<const TokenId> ids;
};

/// One tokenized training sequence.
struct Example {
  std::vector<TokenId> ids;
  /// The loss mask: whether each token is a prediction target. The first token never is.
  /// For a score head, it marks the pooled token instead.
  std::vector<bool> trained;

  std::int64_t trained_tokens() const { return std::count(trained.begin(), trained.end(), true); }

  /// Returns the number of tokens that a forward pass needs. The last target and the tokens after
  /// it are inputs to no loss.
  int input_tokens() const {
    return std::max<int>(0, trained.rend() - std::find(trained.rbegin(), trained.rend(), true) - 1);
  }

  /// Returns how many leading tokens it could take from `first` instead of computing them: at most
  /// those before its first output.
  int shareable_tokens(const Example& first) const {
    const int first_output = std::find(trained.begin(), trained.end(), true) - trained.begin() - 1;
    const int limit = std::max(0, std::min({first_output, input_tokens(), first.input_tokens()}));
    return std::mismatch(ids.begin(), ids.begin() + limit, first.ids.begin()).first - ids.begin();
  }

  std::vector<Answer> answers() const {
    std::vector<Answer> found;
    for (size_t end = 1, begin = 0; end <= ids.size(); ++end) {
      if (!trained[end - 1]) begin = end;
      if (begin == end || (end < ids.size() && trained[end])) continue;
      found.push_back({std::span(ids).first(begin), std::span(ids).subspan(begin, end - begin)});
    }
    return found;
  }
};

/// Splits `rows`, in order, into the fewest groups of at most `max_tokens` and `max_rows`. A row
/// that is longer than `max_tokens` gets a group to itself.
template <class Row, class Length>
std::vector<std::vector<Row>> group_in_order(std::span<const Row> rows, const Length& length_of,
                                             std::int64_t max_tokens, std::int64_t max_rows) {
  std::vector<std::vector<Row>> groups;
  std::int64_t room = 0;
  for (const Row& row : rows) {
    const std::int64_t length = length_of(row);
    if (groups.empty() || length > room || std::ssize(groups.back()) == max_rows) {
      groups.emplace_back();
      room = max_tokens;
    }
    groups.back().push_back(row);
    room -= length;
  }
  return groups;
}

}  // namespace kbit::train
