// A data file as a stream of text, whatever its compression, encoding and line ends.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "train/data/readers/data_files.h"

struct gzFile_s;  // NOLINT(readability-identifier-naming): the name is zlib's.

namespace kbit::train {

/// No row may be longer, so that a file of another kind is not taken into memory whole.
inline constexpr size_t kMaxRowBytes = 16'000'000;

/// Gives UTF-8 with "\n" for every line end, or throws an Error that names the line. Under
/// CompatVersion::v1, stray bytes in UTF-8 pass, and cost only their row.
class TextSource {
 public:
  /// `encoding` is a name that iconv knows, or empty for UTF-8. A byte-order mark overrides it.
  TextSource(const DataFile& file, const std::string& encoding,
             CompatVersion compat = kCurrentCompatVersion);

  const std::string& name() const { return name_; }
  /// That of the next byte, from 1.
  std::int64_t line() const { return line_; }

  /// The next `bytes`, or fewer at the end. Like `take`'s result, valid until either is called.
  std::string_view peek(size_t bytes);
  void skip(size_t bytes);
  void skip_space();

  /// Gives a row's length, or npos if it needs to see more than `text`, which may be all that is
  /// left.
  using FindEnd = std::function<size_t(std::string_view text, bool is_all)>;
  /// Throws an Error if the row is longer than kMostRowBytes.
  std::string_view take(const FindEnd& find_end);
  /// Up to and including `separator`, or to the end.
  std::string_view take_through(std::string_view separator);

 private:
  std::string read_bytes();
  void append(std::string bytes);
  void append_text(std::string_view text);

  std::string name_;
  std::shared_ptr<gzFile_s> file_;
  bool has_ended_ = false;

  std::string encoding_;
  /// An iconv_t. Null if the bytes pass unchecked.
  std::shared_ptr<void> converter_;
  /// The start of a character that the last read cut.
  std::string unconverted_;
  bool ended_in_return_ = false;
  /// Under CompatVersion::v1, until the first bytes beyond ASCII show whether the file is UTF-8.
  bool may_pass_unchecked_ = false;

  std::string text_;
  size_t offset_ = 0;
  std::int64_t line_ = 1;
};

}  // namespace kbit::train
