#pragma once

#include "server/routes/chat_request.h"

namespace kbit::server {

/// Reads the conversation of a Responses request: `instructions`, `input`, `text` and `reasoning`.
Chat read_responses_input(Fields& body, Reservation& memory);

}  // namespace kbit::server
