// The hub's metadata types, and the validation of names that become paths.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace kbit::hub {

inline constexpr const char* kDefaultRevision = "main";

/// Every file of a commit, with its size where that is known.
using Listing = std::map<std::string, std::optional<std::uint64_t>>;

/// The content of a file.
struct Blob {
  /// The SHA-256 of a large file, or the git hash of a small one.
  std::string etag;
  std::uint64_t size = 0;
};

/// Whether `text` is "ORGANIZATION/NAME", or "NAME" alone as for the oldest models.
bool is_model_id(std::string_view text);
bool is_sha1(std::string_view text);
bool is_sha256(std::string_view text);
/// Whether `text` has only letters, digits, `_`, `-` and `.`, with neither `-` nor `.` at an end.
bool is_plain_name(std::string_view text);

}  // namespace kbit::hub
