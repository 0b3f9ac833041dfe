// Text for a terminal: its width, its colours, and protection from control characters.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace kbit {

enum class Style { plain, bold, dim, accent, good, bad };

/// What an output stream can show. The default is a file or a pipe.
struct Terminal {
  /// The width to assume where it cannot be asked for.
  static constexpr size_t kUsualColumns = 80;

  /// Describes a file descriptor. Colour needs a terminal, and NO_COLOR unset.
  static Terminal of(int descriptor);

  /// Returns `text` in the style, or as it is without colour.
  std::string paint(std::string_view text, Style style) const;

  /// The width, or 0 if the stream is no terminal and lines may have any length.
  size_t columns = 0;
  bool has_colour = false;
};

/// Escapes control characters, so that untrusted text cannot control the terminal.
std::string printable(std::string_view text);
/// Returns the columns that printable text takes: two for a wide character, none for a combining
/// one.
size_t display_width(std::string_view text);
/// Cuts printable text to `width` columns, with an ellipsis where it was cut.
std::string clipped(std::string_view text, size_t width);
/// Breaks printable text into lines of at most `width` columns, at spaces where it can.
std::vector<std::string> wrapped(std::string_view text, size_t width);

}  // namespace kbit
