#pragma once

#include <string>
#include <string_view>

#include "convert/ollama/chat_outline.h"

namespace kbit::ollama {

/// The Go template that writes what `outline` records, except `start_token`, which Ollama adds. The
/// result is printable, without triple quotes, whatever the outline holds.
std::string go_template(ChatOutline outline, std::string_view start_token);

}  // namespace kbit::ollama
