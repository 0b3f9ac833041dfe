#include "formats/hub/stored_tokens.h"

#include <algorithm>

#include <fmt/format.h>

#include "base/strings.h"

namespace kbit::hub {
namespace {

/// Removes the first line from `text`, and returns it with its line break.
std::string_view take_ini_line(std::string_view& text) {
  const std::string_view line = text.substr(0, std::min(text.find('\n'), text.size() - 1) + 1);
  text.remove_prefix(line.size());
  return line;
}

std::optional<std::string_view> ini_section_name(std::string_view line) {
  line = trim(line);
  if (!line.starts_with('[') || !line.ends_with(']')) return std::nullopt;
  return line.substr(1, line.size() - 2);
}

}  // namespace

std::optional<StoredToken> find_stored_token(std::string_view text, std::string_view access_token) {
  std::optional<StoredToken> section;
  const auto is_found = [&] { return section && section->access_token == access_token; };
  while (!text.empty()) {
    const std::string_view line = take_ini_line(text);
    if (const auto name = ini_section_name(line)) {
      if (is_found()) break;
      section = StoredToken{.name = std::string(*name)};
    } else if (const size_t sign = line.find('='); section && sign != line.npos) {
      const std::string_view key = trim(line.substr(0, sign));
      const std::string_view value = trim(line.substr(sign + 1));
      if (key == "hf_token") section->access_token = value;
      if (key == "refresh_token") section->refresh_token = value;
      if (key == "expires_at") section->expires_at = to_number<std::int64_t>(value);
    }
  }
  return is_found() ? section : std::nullopt;
}

std::string replace_stored_token(std::string_view text, const StoredToken& token) {
  std::string result;
  bool is_inside = false;
  while (!text.empty()) {
    const std::string_view line = take_ini_line(text);
    if (const auto name = ini_section_name(line)) is_inside = *name == token.name;
    if (!is_inside) result += line;
  }
  if (!result.empty() && !result.ends_with('\n')) result += '\n';
  result += fmt::format("[{}]\nhf_token = {}\nrefresh_token = {}\n", token.name, token.access_token,
                        token.refresh_token);
  if (token.expires_at) result += fmt::format("expires_at = {}\n", *token.expires_at);
  return result + '\n';
}

}  // namespace kbit::hub
