// Keeps a browser login of `hf auth login` alive, by OAuth's refresh grant (RFC 6749, section 6).
#pragma once

#include <string>

#include "formats/hub/http.h"
#include "formats/hub/settings.h"

namespace kbit::hub {

/// Returns the token to send. One from the token file that expires within a day is first exchanged
/// for a new one, which is saved where huggingface_hub finds it. If that fails, there is a warning,
/// and the result is the old token, or nothing once it has expired.
std::string refreshed_token(const ClientConfig& config, HttpSession& session,
                            double connect_seconds);

}  // namespace kbit::hub
