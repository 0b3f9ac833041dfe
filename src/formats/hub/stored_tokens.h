// The INI file in which `hf auth login` keeps its tokens, with a section for each:
//
//   [NAME]
//   hf_token = ...
//   refresh_token = ...
//   expires_at = SECONDS SINCE 1970
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace kbit::hub {

/// A section of the file. Only a login through the browser (OAuth) has the last two members.
struct StoredToken {
  std::string name;
  std::string access_token;
  std::string refresh_token;
  std::optional<std::int64_t> expires_at;
};

/// Returns the section of `text` that holds `access_token`. Lines of any other form are skipped.
std::optional<StoredToken> find_stored_token(std::string_view text, std::string_view access_token);
/// Returns `text` with the section of that name replaced, and every other line as it was.
std::string replace_stored_token(std::string_view text, const StoredToken& token);

}  // namespace kbit::hub
