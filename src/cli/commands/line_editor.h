#pragma once

#include <memory>
#include <optional>
#include <string>

#include <histedit.h>

namespace kbit::cli {

/// Reads lines from the terminal, with editing and a history that lasts as long as the object.
class LineEditor {
 public:
  LineEditor();

  /// Returns nothing at the end of the input, and an empty line after Ctrl-C. Lines that are pasted
  /// together are returned as one. Throws Interrupted if the program is to end.
  std::optional<std::string> read_line();

 private:
  std::unique_ptr<History, decltype(&history_end)> history_;
  std::unique_ptr<EditLine, decltype(&el_end)> editor_;
};

}  // namespace kbit::cli
