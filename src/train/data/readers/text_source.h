// Reads a data file as a stream of text, whatever its compression, encoding and line endings.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "train/data/readers/data_files.h"

struct gzFile_s;  // NOLINT(readability-identifier-naming): the name is zlib's.

namespace kbit::train {

/// The limit on a row's size keeps a file of another kind from being read into memory whole.
inline constexpr size_t kMaxRowBytes = 16'000'000;

/// Yields UTF-8 with LF line endings, or throws an Error that names the line. Under
/// CompatVersion::v1, invalid bytes in UTF-8 pass through and fail only their own row.
class TextSource {
 public:
  /// `encoding` is a name that iconv knows, or empty for UTF-8. A byte-order mark overrides it.
  TextSource(const DataFile& file, const std::string& encoding,
             CompatVersion compat = kCurrentCompatVersion);

  const std::string& name() const { return name_; }
  /// Returns the line number of the next byte, from 1.
  std::int64_t line() const { return line_; }

  /// Returns the next `bytes`, or fewer at the end. The view lasts until `peek` or `take` is
  /// called.
  std::string_view peek(size_t bytes);
  void skip(size_t bytes);
  void skip_space();

  /// Returns a row's length, or npos if it needs more than `text`. `is_all` means that no more is
  /// left.
  using FindEnd = std::function<size_t(std::string_view text, bool is_all)>;
  /// Throws an Error if the row is longer than kMaxRowBytes.
  std::string_view take(const FindEnd& find_end);
  /// Takes the text up to and including `separator`, or to the end.
  std::string_view take_through(std::string_view separator);

 private:
  std::string read_bytes();
  void append(std::string bytes);
  void append_text(std::string_view text);

  std::string name_;
  size_t chunk_bytes_ = 1 << 16;
  std::shared_ptr<gzFile_s> file_;
  bool has_ended_ = false;

  std::string encoding_;
  /// An iconv_t. Null if the bytes pass unchecked.
  std::shared_ptr<void> converter_;
  /// The bytes of a character that the last read split.
  std::string unconverted_;
  bool ended_in_return_ = false;
  /// CompatVersion::v1 sets this until the first non-ASCII bytes show whether the file is UTF-8.
  bool may_pass_unchecked_ = false;

  std::string text_;
  size_t offset_ = 0;
  std::int64_t line_ = 1;
};

}  // namespace kbit::train
