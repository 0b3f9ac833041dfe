#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace kbit::text {

/// Ends a stream of text before the first stop string that it completes. The result does not
/// depend on how the text is cut into pieces.
class StopStrings {
 public:
  /// Throws an Error if a string is empty or not valid UTF-8.
  explicit StopStrings(std::vector<std::string> strings);

  /// Returns the text that is safe to send. A possible start of a stop string is held back.
  /// Without `may_stop`, a stop string that ends within `piece` is ordinary text.
  std::string push(std::string_view piece, bool may_stop = true);
  /// Returns the text that is still held back, when a stream ends for another reason.
  std::string finish();
  bool stopped() const { return match_.has_value(); }
  /// The index of the string that stopped the text.
  std::optional<size_t> match() const { return match_; }

 private:
  /// A Knuth-Morris-Pratt search that advances one byte at a time.
  struct Search {
    std::string target;
    /// For each prefix of `target`, the length of its longest proper suffix that is a prefix too.
    std::vector<size_t> borders;
    size_t matched = 0;

    void advance(char byte);
  };

  std::vector<Search> searches_;
  std::string held_;
  std::optional<size_t> match_;
};

}  // namespace kbit::text
