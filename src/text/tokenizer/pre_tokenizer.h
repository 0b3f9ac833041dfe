// Pre-tokenizers split a text into pieces, which no token spans.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "text/tokenizer/pattern.h"
#include "text/tokenizer/prepend_scheme.h"

namespace kbit::text {

/// A piece is never empty, and is valid only during the call that receives it.
struct Piece {
  std::string_view text;
  bool starts_text = false;
};

using PieceSink = std::function<void(Piece)>;
using PreTokenizer = std::function<void(Piece, const PieceSink&)>;

/// What a split does with the matches of its pattern (`behavior` in tokenizer.json).
enum class Delimiter { removed, isolated, merged_with_previous, merged_with_next, contiguous };

/// With `invert`, what lies between the matches counts as the delimiters.
PreTokenizer split_pre_tokenizer(Pattern pattern, Delimiter delimiter, bool invert = false);
/// Puts `prefix` before the pieces that do not start with it.
PreTokenizer prefix_pre_tokenizer(std::string prefix, PrependScheme which);
/// Writes `replacement` for each space.
PreTokenizer space_pre_tokenizer(std::string replacement);
/// Maps each byte to one printable character of GPT-2's alphabet.
PreTokenizer byte_level_pre_tokenizer();

/// Passes each piece from one step on to the next, and those of the last to `sink`.
void pre_tokenize(std::span<const PreTokenizer> steps, Piece piece, const PieceSink& sink);

}  // namespace kbit::text
