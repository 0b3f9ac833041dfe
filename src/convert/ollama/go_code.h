// Helpers that emit Go text/template code.
#pragma once

#include <string>
#include <string_view>

#include <fmt/format.h>

#include "base/utf8.h"

namespace kbit::ollama {

/// A string constant in printable ASCII.
inline std::string go_quoted(std::string_view text) {
  std::string quoted = "\"";
  for (; !text.empty(); text.remove_prefix(utf8::first(text).length)) {
    const auto code = static_cast<std::uint32_t>(utf8::first(text).code);
    if (code == '\n') {
      quoted += "\\n";
    } else if (code == '"' || code == '\\') {
      quoted += {'\\', text.front()};
    } else if (code >= ' ' && code <= '~') {
      quoted += text.front();
    } else {
      quoted += code > 0xFFFF ? fmt::format("\\U{:08x}", code) : fmt::format("\\u{:04x}", code);
    }
  }
  return quoted + '"';
}

/// Emits one action per line. All text is in string constants, so the indentation renders as
/// nothing.
class GoCode {
 public:
  void act(std::string_view action) {
    code_ += fmt::format("{:{}}{{{{- {} -}}}}\n", "", 2 * depth_, action);
  }
  void text(std::string_view text) {
    if (!text.empty()) act(go_quoted(text));
  }
  void open(std::string_view action) {
    act(action);
    ++depth_;
  }
  void otherwise(std::string_view condition = "") {
    --depth_;
    open(condition.empty() ? "else" : fmt::format("else if {}", condition));
  }
  void close() {
    --depth_;
    act("end");
  }
  /// Emits `line` verbatim, for actions that read better on one line.
  void raw(std::string_view line) { code_ += fmt::format("{:{}}{}\n", "", 2 * depth_, line); }

  const std::string& code() const { return code_; }

 private:
  std::string code_;
  int depth_ = 0;
};

}  // namespace kbit::ollama
