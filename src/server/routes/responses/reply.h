#pragma once

#include "server/routes/responses/input.h"

namespace kbit::server {

/// Generates the response, sends it whole or as events, and stores it if `setup` says so.
void start_response(RouteContext& context, GenerationRequest generation, ResponseSetup setup);

}  // namespace kbit::server
