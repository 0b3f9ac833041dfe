// Messages that are laid out for the terminal. Unlike those of log.h, they are written as they are,
// so any untrusted text in them must have gone through `printable`.
#pragma once

#include <string_view>

#include "base/terminal.h"

namespace kbit::log {

/// Describes where the messages go. A log handler gets no colour.
Terminal terminal();
/// Writes whole lines, each with its line break, at the level `info`.
void styled(std::string_view lines);
/// Works like `status`.
void styled_status(std::string_view line);

}  // namespace kbit::log
