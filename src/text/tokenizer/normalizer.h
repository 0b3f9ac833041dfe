// Normalizers rewrite a text before pre-tokenization.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "text/byte_range.h"
#include "text/tokenizer/pattern.h"
#include "text/tokenizer/prepend_scheme.h"
#include "text/tokenizer/unicode.h"

namespace kbit::text {

/// A text with sorted ranges that are tracked through normalization. The replacement of marked
/// bytes is marked.
struct MarkedText {
  std::string text;
  std::vector<ByteRange> marks;
  /// Whether this segment starts the whole text, with no added token before it.
  bool starts_text = false;
};

using Normalizer = std::function<MarkedText(const MarkedText&)>;

Normalizer unicode_normalizer(NormalForm form);
/// Prepends `prefix`, except to an empty text.
Normalizer prepend_normalizer(std::string prefix, PrependScheme which = PrependScheme::all);
Normalizer replace_normalizer(Pattern pattern, std::string replacement);

MarkedText normalize(std::span<const Normalizer> steps, MarkedText text);

}  // namespace kbit::text
