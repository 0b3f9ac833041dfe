#include "text/tokenizer/pre_tokenizer.h"

#include <utility>

#include "base/strings.h"
#include "text/tokenizer/byte_level.h"

namespace kbit::text {
namespace {

/// Receives the matches and gaps of a piece in order, and emits them joined as `Delimiter` says.
class Splitter {
 public:
  Splitter(Piece piece, Delimiter delimiter, bool invert, const PieceSink& sink)
      : piece_(piece), delimiter_(delimiter), invert_(invert), sink_(sink) {}

  void match(ByteRange range) {
    if (open_.end < range.begin) extend(range.begin, invert_);
    extend(range.end, !invert_);
  }

  void finish() {
    if (open_.end < piece_.text.size()) extend(piece_.text.size(), invert_);
    flush();
  }

 private:
  bool joins(bool is_delimiter) const {
    switch (delimiter_) {
      case Delimiter::merged_with_previous:
        return is_delimiter && !after_delimiter_;
      case Delimiter::merged_with_next:
        return after_delimiter_ && !is_delimiter;
      case Delimiter::contiguous:
        return is_delimiter == after_delimiter_;
      default:
        return false;
    }
  }

  void extend(size_t end, bool is_delimiter) {
    if (!joins(is_delimiter)) flush();
    open_.end = end;
    after_delimiter_ = is_delimiter;
  }

  void flush() {
    if (open_.size() > 0 && !(after_delimiter_ && delimiter_ == Delimiter::removed)) {
      sink_(
          {piece_.text.substr(open_.begin, open_.size()), piece_.starts_text && open_.begin == 0});
    }
    open_.begin = open_.end;
  }

  Piece piece_;
  Delimiter delimiter_;
  bool invert_;
  const PieceSink& sink_;
  /// The range that has been received but not yet emitted.
  ByteRange open_;
  bool after_delimiter_ = false;
};

}  // namespace

PreTokenizer split_pre_tokenizer(Pattern pattern, Delimiter delimiter, bool invert) {
  return [pattern = std::move(pattern), delimiter, invert](Piece piece, const PieceSink& sink) {
    Splitter splitter(piece, delimiter, invert, sink);
    pattern.find_all(piece.text, [&](ByteRange match) { splitter.match(match); });
    splitter.finish();
  };
}

PreTokenizer prefix_pre_tokenizer(std::string prefix, PrependScheme which) {
  return [prefix = std::move(prefix), which](Piece piece, const PieceSink& sink) {
    const bool wanted =
        which == PrependScheme::all || (which == PrependScheme::first && piece.starts_text);
    if (wanted && !piece.text.starts_with(prefix)) {
      sink({prefix + std::string(piece.text), piece.starts_text});
    } else {
      sink(piece);
    }
  };
}

PreTokenizer space_pre_tokenizer(std::string replacement) {
  return [replacement = std::move(replacement)](Piece piece, const PieceSink& sink) {
    sink({replace_all(piece.text, " ", replacement), piece.starts_text});
  };
}

PreTokenizer byte_level_pre_tokenizer() {
  return [](Piece piece, const PieceSink& sink) {
    sink({to_byte_level(piece.text), piece.starts_text});
  };
}

void pre_tokenize(std::span<const PreTokenizer> steps, Piece piece, const PieceSink& sink) {
  if (steps.empty()) {
    sink(piece);
    return;
  }
  const auto next = [&](Piece part) { pre_tokenize(steps.subspan(1), part, sink); };
  // Wrapping a reference allocates nothing.
  steps.front()(piece, std::cref(next));
}

}  // namespace kbit::text
