#include "text/tokenizer/normalizer.h"

#include <algorithm>
#include <string_view>
#include <utility>

namespace kbit::text {
namespace {

/// Copies a text from left to right, with changes, and moves its marks along.
class Rewriter {
 public:
  explicit Rewriter(const MarkedText& source) : text_(source.text), marks_(source.marks) {
    result_.text.reserve(text_.size());
    result_.starts_text = source.starts_text;
  }

  /// `range` must not start before the end of the last one.
  void replace(ByteRange range, std::string_view replacement) {
    copy_until(range.begin);
    const size_t begin = result_.text.size();
    result_.text += replacement;
    if (!marks_.empty() && marks_.front().begin < range.end) mark({begin, result_.text.size()});
    advance_to(range.end);
  }

  MarkedText finish() {
    copy_until(text_.size());
    return std::move(result_);
  }

 private:
  void copy_until(size_t end) {
    const size_t base = result_.text.size();
    for (const ByteRange& old : marks_) {
      if (old.begin >= end) break;
      mark({base + std::max(old.begin, at_) - at_, base + std::min(old.end, end) - at_});
    }
    result_.text += text_.substr(at_, end - at_);
    advance_to(end);
  }

  void advance_to(size_t at) {
    at_ = at;
    while (!marks_.empty() && marks_.front().end <= at_) marks_ = marks_.subspan(1);
  }

  void mark(ByteRange range) {
    if (range.size() == 0) return;
    if (!result_.marks.empty() && result_.marks.back().end == range.begin) {
      result_.marks.back().end = range.end;
    } else {
      result_.marks.push_back(range);
    }
  }

  std::string_view text_;
  /// The marks that end after `at_`.
  std::span<const ByteRange> marks_;
  size_t at_ = 0;
  MarkedText result_;
};

bool is_ascii_byte(char byte) {
  return static_cast<unsigned char>(byte) < 0x80;
}

}  // namespace

Normalizer unicode_normalizer(NormalForm form) {
  return [form](const MarkedText& source) {
    const std::string_view text = source.text;
    Rewriter rewriter(source);
    // ASCII is already normalized, and never combines with what precedes it. So each run of other
    // characters is normalized separately, together with the one character before it.
    for (size_t end = 0; end < text.size();) {
      if (is_ascii_byte(text[end++])) continue;
      const size_t begin = end > 1 ? end - 2 : 0;
      while (end < text.size() && !is_ascii_byte(text[end])) ++end;

      std::string_view before = text.substr(begin, end - begin);
      const std::string normal = to_normal_form(before, form);
      std::string_view after = normal;
      // Replace only what differs, so that marks spread no further than they must.
      const size_t same = std::ranges::mismatch(before, after).in1 - before.begin();
      before.remove_prefix(same);
      after.remove_prefix(same);
      while (before.size() > 1 && !after.empty() && before.back() == after.back()) {
        before.remove_suffix(1);
        after.remove_suffix(1);
      }
      rewriter.replace({begin + same, begin + same + before.size()}, after);
    }
    return rewriter.finish();
  };
}

Normalizer prepend_normalizer(std::string prefix, PrependScheme which) {
  return [prefix = std::move(prefix), which](const MarkedText& source) {
    const bool wanted =
        which == PrependScheme::all || (which == PrependScheme::first && source.starts_text);
    Rewriter rewriter(source);
    if (wanted && !source.text.empty()) rewriter.replace({0, 0}, prefix);
    return rewriter.finish();
  };
}

Normalizer replace_normalizer(Pattern pattern, std::string replacement) {
  return [pattern = std::move(pattern),
          replacement = std::move(replacement)](const MarkedText& source) {
    Rewriter rewriter(source);
    pattern.find_all(source.text, [&](ByteRange match) { rewriter.replace(match, replacement); });
    return rewriter.finish();
  };
}

MarkedText normalize(std::span<const Normalizer> steps, MarkedText text) {
  for (const Normalizer& step : steps) text = step(text);
  return text;
}

}  // namespace kbit::text
