// The environment variables of huggingface_hub.
#pragma once

#include <optional>
#include <string>

#include "kbit/doctor.h"

namespace kbit::hub {

Choice<std::string> cache_folder();

/// The variable that forbids requests, if one does.
std::optional<std::string> offline_variable();

/// What only a request needs.
struct ClientConfig {
  static ClientConfig from_environment();

  /// Without a final slash.
  std::string endpoint;
  /// Empty if there is none. Must never appear in a message.
  std::string token;
  /// The variable or file that the token came from.
  std::string token_source;
  /// For a whole reply about a model or a file.
  double metadata_seconds = 0;
  /// For a download that receives nothing.
  double stall_seconds = 0;
};

}  // namespace kbit::hub
