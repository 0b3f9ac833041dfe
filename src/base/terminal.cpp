#include "base/terminal.h"

#include <array>
#include <clocale>
#include <cwchar>

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/os/machine.h"
#include "base/utf8.h"

namespace kbit {
namespace {

size_t character_width(char32_t code) {
  // The process's own locale may be "C", which knows only ASCII.
  static auto* const unicode = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  if (code < 0x80 || unicode == nullptr) return 1;
  auto* const outer = uselocale(unicode);
  const int width = wcwidth(static_cast<wchar_t>(code));
  uselocale(outer);
  return width < 0 ? 1 : width;
}

/// Returns the length in bytes of the longest start of `text` that fits in `width` columns.
size_t fitting_bytes(std::string_view text, size_t width) {
  size_t bytes = 0;
  for (size_t used = 0; bytes < text.size();) {
    const utf8::Character character = utf8::first(text.substr(bytes));
    used += character_width(character.code);
    if (used > width) break;
    bytes += character.length;
  }
  return bytes;
}

}  // namespace

Terminal Terminal::of(int descriptor) {
  if (isatty(descriptor) == 0 || environment("TERM") == "dumb") return {};
  winsize size{};
  const bool has_size = ioctl(descriptor, TIOCGWINSZ, &size) == 0 && size.ws_col > 0;
  return {has_size ? size.ws_col : kUsualColumns, !environment("NO_COLOR")};
}

std::string Terminal::paint(std::string_view text, Style style) const {
  // These are the SGR parameters, in the order of Style.
  constexpr std::array kCodes{"", "1", "2", "36", "32", "31"};
  if (!has_colour || style == Style::plain || text.empty()) return std::string(text);
  return fmt::format("\x1b[{}m{}\x1b[0m", kCodes[static_cast<size_t>(style)], text);
}

std::string printable(std::string_view text) {
  std::string safe;
  while (!text.empty()) {
    const utf8::Character character = utf8::first(text);
    if (character.code < ' ' || (character.code >= 0x7F && character.code < 0xA0)) {
      safe += fmt::format("\\x{:02x}", static_cast<int>(character.code));
    } else {
      utf8::append(safe, character.code);
    }
    text.remove_prefix(character.length);
  }
  return safe;
}

size_t display_width(std::string_view text) {
  size_t width = 0;
  while (!text.empty()) {
    const utf8::Character character = utf8::first(text);
    width += character_width(character.code);
    text.remove_prefix(character.length);
  }
  return width;
}

std::string clipped(std::string_view text, size_t width) {
  if (fitting_bytes(text, width) == text.size()) return std::string(text);
  return width == 0 ? "" : std::string(text.substr(0, fitting_bytes(text, width - 1))) + "…";
}

std::vector<std::string> wrapped(std::string_view text, size_t width) {
  std::vector<std::string> lines;
  do {
    size_t end = fitting_bytes(text, width);
    if (end == 0 && !text.empty()) end = utf8::first(text).length;
    const size_t space = end < text.size() ? text.rfind(' ', end) : std::string_view::npos;
    const bool breaks_at_space = space != std::string_view::npos && space > 0;
    lines.emplace_back(text.substr(0, breaks_at_space ? space : end));
    text.remove_prefix(breaks_at_space ? space + 1 : end);
  } while (!text.empty());
  return lines;
}

}  // namespace kbit
