#pragma once

#include <string>
#include <string_view>

#include "convert/ollama/chat_outline.h"

namespace kbit::ollama {

/// The Go template that writes what `outline` records, but for `start_token`, which Ollama adds.
/// Whatever the texts hold, it is printable, and has no three quotes in a row.
std::string go_template(ChatOutline outline, std::string_view start_token);

}  // namespace kbit::ollama
