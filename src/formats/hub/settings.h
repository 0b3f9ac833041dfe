// The environment variables of huggingface_hub.
#pragma once

#include <optional>
#include <string>

#include "kbit/doctor.h"

namespace kbit::hub {

Choice<std::string> cache_folder();

/// Returns the name of the variable that turns on offline mode, if one is set.
std::optional<std::string> offline_variable();

/// The settings that are needed only when a request is made.
struct ClientConfig {
  static ClientConfig from_environment();

  /// The hub's URL, without a final slash.
  std::string endpoint;
  /// The access token, or empty. It must never appear in a message.
  std::string token;
  /// The variable or file that the token came from.
  std::string token_source;
  /// The timeout for a whole metadata request.
  double metadata_seconds = 0;
  /// The timeout for a download that receives no data.
  double stall_seconds = 0;
};

}  // namespace kbit::hub
