#pragma once

#include "server/chat_order.h"

namespace kbit::server {

/// Reads the conversation of a Responses request: `instructions`, `input`, `text` and `reasoning`.
Chat read_responses_input(Fields& body, Reservation& memory);

}  // namespace kbit::server
