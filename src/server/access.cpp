#include "server/access.h"

#include <algorithm>
#include <cstring>

#include <openssl/crypto.h>
#include <openssl/sha.h>

#include "base/strings.h"
#include "server/routes/fields.h"

namespace kbit::server {
namespace {

std::string_view authority_of(std::string_view origin) {
  const size_t at = origin.find("://");
  return at == std::string_view::npos ? "" : origin.substr(at + 3);
}

Digest digest_of(std::string_view key) {
  Digest digest{};
  SHA256(reinterpret_cast<const unsigned char*>(key.data()), key.size(), digest.data());
  return digest;
}

/// The keys in OpenAI's header and in Anthropic's. A client may fill one with a placeholder.
std::array<std::string_view, 2> presented_keys(const HttpRequest& request) {
  constexpr std::string_view kScheme = "bearer ";
  const std::string_view given = request.header("authorization");
  const bool is_bearer = ascii_lower(given.substr(0, kScheme.size())) == kScheme;
  return {is_bearer ? trim(given.substr(kScheme.size())) : std::string_view(),
          trim(request.header("x-api-key"))};
}

}  // namespace

std::uint64_t cache_scope(std::string_view api_key, std::string_view salt) {
  const Digest digest = digest_of(fmt::format("{} {}{}", api_key.size(), api_key, salt));
  std::uint64_t scope = 0;
  std::memcpy(&scope, digest.data(), sizeof(scope));
  return scope;
}

Access::Access(const ServeOptions& options, bool is_loopback)
    : host_(ascii_lower(options.host)), checks_host_(is_loopback && options.api_key.empty()) {
  for (const std::string& key : options.api_key) {
    if (trim(key) != key || key.empty())
      throw error("an API key is empty, or has white space at an end").cure("correct --api-key");
    keys_.push_back(digest_of(key));
  }
  for (std::string origin : options.allowed_origins) {
    if (origin.ends_with('/')) origin.pop_back();
    const std::string_view authority = authority_of(origin);
    if (origin != "*" && (authority.empty() || authority.find('/') != std::string_view::npos)) {
      throw error("--allowed-origins has '{}', which is no origin", origin)
          .cure("write it as https://example.com or http://localhost:3000");
    }
    origins_.push_back(ascii_lower(origin));
  }
}

bool Access::is_own_name(std::string_view host) const {
  const std::string_view name = host.substr(0, host.rfind(':'));
  const bool is_address =
      host.starts_with('[') || name.find_first_not_of("0123456789.") == std::string_view::npos;
  return is_address || name == "localhost" || name.ends_with(".localhost") || name == host_ ||
         std::ranges::any_of(origins_, [&](const std::string& origin) {
           return origin == "*" || authority_of(origin) == host;
         });
}

void Access::check_origin(const HttpRequest& request, Headers& headers) const {
  const std::string host = ascii_lower(request.header("host"));
  // This prevents DNS rebinding, where a site points its name at this machine to pass as
  // same-origin.
  if (checks_host_ && !is_own_name(host)) {
    throw ApiError(error("the request is for the host '{}', not for this machine", host)
                       .cure("start the server with --api-key, or name it in --allowed-origins"),
                   "", 403);
  }
  if (!origins_.empty()) headers.emplace_back("Vary", "Origin");
  const std::string origin = ascii_lower(request.header("origin"));
  if (origin.empty() || (!host.empty() && authority_of(origin) == host)) return;
  if (std::ranges::count(origins_, "*") > 0) {
    headers.emplace_back("Access-Control-Allow-Origin", "*");
  } else if (std::ranges::count(origins_, origin) > 0) {
    headers.emplace_back("Access-Control-Allow-Origin", origin);
  } else {
    throw ApiError(error("pages from {} may not call this server", origin)
                       .cure("start it with --allowed-origins"),
                   "", 403);
  }
}

std::string_view Access::key_of(const HttpRequest& request) const {
  if (keys_.empty()) return {};
  for (const std::string_view given : presented_keys(request)) {
    const Digest digest = digest_of(given);
    int matches = 0;
    for (const Digest& key : keys_)
      matches += CRYPTO_memcmp(key.data(), digest.data(), key.size()) == 0 ? 1 : 0;
    if (matches > 0) return given;
  }
  return {};
}

void Access::check_key(const HttpRequest& request) const {
  if (keys_.empty() || !key_of(request).empty()) return;
  const auto [bearer, plain] = presented_keys(request);
  throw ApiError(error("the API key is {}", bearer.empty() && plain.empty() ? "missing" : "wrong")
                     .cure("send the header 'Authorization: Bearer KEY' or 'x-api-key: KEY'"),
                 "", 401, "invalid_api_key");
}

}  // namespace kbit::server
