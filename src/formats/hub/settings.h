// The environment variables of huggingface_hub.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "kbit/doctor.h"

namespace kbit::hub {

Choice<std::string> cache_folder();

/// Returns the name of the variable that turns on offline mode, if one is set.
std::optional<std::string> offline_variable();

/// Whether `token` has only characters that are safe in a header.
bool is_printable_token(std::string_view token);

/// The settings that are needed only when a request is made.
struct ClientConfig {
  static ClientConfig from_environment();

  /// The hub's URL, without a final slash.
  std::string endpoint;
  /// The access token, or empty. It must never appear in a message.
  std::string token;
  /// The variable or file that the token came from.
  std::string token_source;
  /// That file, or empty for a variable.
  std::filesystem::path token_file;
  /// The timeout for a whole metadata request.
  double metadata_seconds = 0;
  /// The timeout for a download that receives no data.
  double stall_seconds = 0;
  /// The hub's CDN refuses to send a larger file whole, so it is fetched in ranges.
  std::uint64_t max_whole_file_bytes = 50'000'000'000;
  std::uint64_t range_bytes = 1'000'000'000;
};

}  // namespace kbit::hub
