#include "formats/hub/oauth.h"

#include <cstdint>
#include <cstdlib>
#include <ctime>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>

#include <fcntl.h>
#include <nlohmann/json.hpp>
#include <unistd.h>

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "base/os/machine.h"
#include "base/strings.h"
#include "formats/hub/file_lock.h"
#include "formats/hub/stored_tokens.h"

namespace kbit::hub {
namespace {

constexpr size_t kMaxLoginBytes = 1'000'000;
constexpr std::int64_t kRefreshMarginSeconds = 24 * 60 * 60;
constexpr std::int64_t kRefreshPauseSeconds = 300;

/// Replaces a file atomically, with one that only its owner can read.
void write_secret(const fs::path& link, std::string_view content) {
  std::error_code ignored;
  const std::string path = fs::weakly_canonical(link, ignored);
  std::string temporary = path + ".XXXXXX";
  const Descriptor file(mkostemp(temporary.data(), O_CLOEXEC));
  if (file.get() < 0) throw system_error("cannot write {}", path);
  try {
    file.write_all(std::as_bytes(std::span(content)), path);
    if (fsync(file.get()) != 0 || rename(temporary.c_str(), path.c_str()) != 0)
      throw system_error("cannot write {}", path);
  } catch (const Error&) {
    unlink(temporary.c_str());
    throw;
  }
}

StoredToken exchange_refresh_token(StoredToken login, const ClientConfig& config,
                                   HttpSession& session, double connect_seconds) {
  // A refresh token is valid only with the public id of the client that it was issued to.
  const std::string client = environment("HF_DEVICE_CODE_OAUTH_CLIENT_ID")
                                 .value_or("26be6b09-91c5-47da-9861-d2d2bb7a7e36");
  std::string body;
  const HttpResponse response = session.send(
      {.url = config.endpoint + "/oauth/token",
       .form = fmt::format("grant_type=refresh_token&refresh_token={}&client_id={}",
                           percent_encode(login.refresh_token), percent_encode(client)),
       .connect_seconds = connect_seconds,
       .total_seconds = config.stall_seconds,
       .on_body = [&](const HttpResponse&, std::string_view piece) {
         body += piece;
         return body.size() <= kMaxLoginBytes;
       }});
  if (!response.failure.empty()) throw Error(response.failure);

  const auto reply = nlohmann::json::parse(body, nullptr, /*allow_exceptions=*/false);
  const auto token_at = [&](const char* key) {
    const auto found = reply.find(key);
    const std::string token =
        found != reply.end() && found->is_string() ? found->get<std::string>() : "";
    return is_printable_token(token) ? token : "";
  };
  login.access_token = token_at("access_token");
  // The reply may quote a token, so only its status is shown.
  if (login.access_token.empty())
    throw error("the hub gave no new token (HTTP {})", response.status);
  if (const std::string rotated = token_at("refresh_token"); !rotated.empty())
    login.refresh_token = rotated;
  login.expires_at.reset();
  if (const auto life = reply.find("expires_in"); life != reply.end() && life->is_number_unsigned())
    login.expires_at = std::time(nullptr) + life->get<std::uint32_t>();
  return login;
}

std::string refresh_and_save(const StoredToken& login, const fs::path& stored,
                             const ClientConfig& config, HttpSession& session,
                             double connect_seconds) {
  // The exchange may use up the refresh token, so it is made only if its result can be saved.
  for (const fs::path& path : {stored, config.token_file, stored.parent_path() / "."}) {
    if (access(path.c_str(), W_OK) != 0) throw system_error("cannot write {}", path.string());
  }
  const FileLock lock(fs::path(stored).concat(".lock"), "refreshing the hub login");
  // The process that held the lock may have made the exchange.
  std::string current(trim(read_file(config.token_file, kMaxLoginBytes)));
  if (current != login.access_token && is_printable_token(current)) return current;

  const StoredToken fresh = exchange_refresh_token(login, config, session, connect_seconds);
  write_secret(stored, replace_stored_token(read_file(stored, kMaxLoginBytes), fresh));
  write_secret(config.token_file, fresh.access_token);
  return fresh.access_token;
}

}  // namespace

std::string refreshed_token(const ClientConfig& config, HttpSession& session,
                            double connect_seconds) {
  const fs::path stored = config.token_file.parent_path() / "stored_tokens";
  if (config.token.empty() || config.token_file.empty() || access(stored.c_str(), R_OK) != 0)
    return config.token;

  // A command opens several repositories, and they share one attempt.
  static std::mutex mutex;
  static std::string last_token;
  static std::int64_t last_time = 0;
  const std::lock_guard lock(mutex);
  const std::int64_t now = std::time(nullptr);
  bool has_expired = false;
  try {
    const std::optional<StoredToken> login =
        find_stored_token(read_file(stored, kMaxLoginBytes), config.token);
    if (!login || login->refresh_token.empty() || !login->expires_at ||
        *login->expires_at > now + kRefreshMarginSeconds) {
      return config.token;
    }
    has_expired = *login->expires_at <= now;
    if (config.token != last_token || now >= last_time + kRefreshPauseSeconds) {
      last_time = now;
      last_token = config.token;
      return last_token = refresh_and_save(*login, stored, config, session, connect_seconds);
    }
  } catch (const Error& failure) {
    log::warning("cannot refresh the hub login in {}: {}; {}", stored.string(), failure.cause(),
                 has_expired ? "it has expired, so private and gated models need `hf auth login`"
                             : "using it as it is");
  }
  return has_expired ? "" : config.token;
}

}  // namespace kbit::hub
