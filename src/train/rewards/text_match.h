// Compares a generated answer with a reference. The texts must be valid UTF-8.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace kbit::train {

/// Replaces invalid bytes, as where a token limit cuts a character, with U+FFFD.
std::string as_valid_utf8(std::string_view text);

/// Returns the text after the last `</think>`, or all of it, without surrounding white space.
std::string_view final_answer(std::string_view completion);

/// Returns the words of `text` under SQuAD's normalization (Rajpurkar et al., 2016): lower case,
/// without ASCII punctuation, and without the articles "a", "an" and "the".
std::vector<std::string> normalized_words(std::string_view text);
/// Returns SQuAD's F1, the harmonic mean of precision and recall over the normalized words.
double word_f1(std::string_view answer, std::string_view reference);

/// Returns the last decimal number of `text` in a canonical form, in which "1,200.50" equals
/// "1200.5". A minus sign counts unless it follows a letter or a digit, as in "10-5".
std::optional<std::string> last_number(std::string_view text);

}  // namespace kbit::train
