#pragma once

#include "server/routes/generation_request.h"

namespace kbit::server::anthropic {

/// Answers with a message of Anthropic's API, or with its stream of events. With `omits_thinking`,
/// a thinking block has a signature but no text.
void start_reply(RouteContext& context, GenerationRequest generation, bool omits_thinking);

}  // namespace kbit::server::anthropic
