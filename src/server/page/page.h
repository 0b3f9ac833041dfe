// Serves the chat page, whose files are compiled into the program.
#pragma once

#include <optional>
#include <string_view>

#include "server/http/http.h"

namespace kbit::server {

/// The response for the page's file at `path`, if it has one there.
std::optional<HttpResponse> page_response(std::string_view path);

}  // namespace kbit::server
