#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "kbit/server.h"
#include "server/http/http.h"

namespace kbit::server {

using Digest = std::array<unsigned char, 32>;

/// Access control: API keys, CORS and the Host header. Each check throws an ApiError.
class Access {
 public:
  Access(const ServeOptions& options, bool is_loopback);

  /// Rejects cross-origin requests, or adds the CORS headers if their origin is allowed.
  void check_origin(const HttpRequest& request, Headers& headers) const;
  void check_key(const HttpRequest& request) const;
  /// The valid key that a request presents. Empty if there is none, or the server has no keys.
  std::string_view key_of(const HttpRequest& request) const;

 private:
  bool is_own_name(std::string_view host) const;

  /// SHA-256 digests of the API keys, so that comparing them reveals nothing of a key's length.
  std::vector<Digest> keys_;
  std::vector<std::string> origins_;
  std::string host_;
  bool checks_host_;
};

/// The prefix cache namespace of an API key and a `cache_salt`. A client cannot reach another's
/// namespace without knowing both.
std::uint64_t cache_scope(std::string_view api_key, std::string_view salt);

}  // namespace kbit::server
