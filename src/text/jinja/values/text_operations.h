// The string operations that methods, filters and operators share. All of them keep marks.
#pragma once

#include <cstdint>
#include <limits>

#include "text/jinja/values/text.h"

namespace kbit::jinja {

inline constexpr size_t kNotFound = std::string_view::npos;
inline constexpr size_t kUnlimited = std::numeric_limits<size_t>::max();

enum class Side : std::uint8_t { left, right, both };

using Texts = MeteredVector<Text>;

size_t find_first(std::string_view text, std::string_view part, size_t from = 0);
size_t find_last(std::string_view text, std::string_view part);

/// The end of the white space that begins at `offset`.
size_t skip_space(std::string_view text, size_t offset);
/// The start of the white space that ends `text`.
size_t trailing_space(std::string_view text);

/// Removes any of `characters`, or white space if that is null.
Text strip(const Text& text, Side side, const Text* characters);
/// Cuts at `separator`, or at runs of white space if that is null, starting from the given side.
Texts split(const Text& text, const Text* separator, size_t max_cuts, Side side);
Texts split_lines(const Text& text, bool keep_ends);
Text replace(const Text& text, std::string_view old_part, const Text& new_part, size_t max_count);
Text repeat(const Text& text, size_t count);
/// Adds `fill` on the given side, until there are `width` characters.
Text pad(const Text& text, size_t width, Side side, const Text& fill);
Text escape_html(const Text& text);

}  // namespace kbit::jinja
