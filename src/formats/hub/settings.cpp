#include "formats/hub/settings.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <cstring>

#include <pwd.h>
#include <unistd.h>

#include "base/error.h"
#include "base/files.h"
#include "base/os/machine.h"
#include "base/strings.h"

namespace kbit::hub {
namespace {

fs::path user_home() {
  if (const auto home = environment("HOME")) return *home;
  const passwd* user = getpwuid(getuid());
  return user != nullptr ? user->pw_dir : "/";
}

/// Expands a leading "~" or "~user", as Python's `expanduser` does.
std::string expand_home(const std::string& path) {
  if (!path.starts_with('~')) return path;
  const size_t end = std::min(path.find('/'), path.size());
  if (end == 1) return user_home().string() + path.substr(end);
  const passwd* user = getpwnam(path.substr(1, end - 1).c_str());
  return user != nullptr ? user->pw_dir + path.substr(end) : path;
}

/// Expands $NAME and ${NAME}, as Python's `expandvars` does: a variable that is not set stays.
std::string expand_variables(std::string path) {
  for (size_t at = 0; (at = path.find('$', at)) != std::string::npos;) {
    size_t end = at + 1;
    while (std::isalnum(static_cast<unsigned char>(path[end])) != 0 || path[end] == '_') ++end;
    std::string name = path.substr(at + 1, end - at - 1);
    if (const size_t brace = path.find('}', at); path[at + 1] == '{' && brace != path.npos) {
      name = path.substr(at + 2, brace - at - 2);
      end = brace + 1;
    }
    const char* value = std::getenv(name.c_str());
    if (value != nullptr) path.replace(at, end - at, value);
    at = value != nullptr ? at + std::strlen(value) : end;
  }
  return path;
}

/// No shell has expanded a value that comes from a Dockerfile, a .env file or a service's unit.
std::optional<fs::path> path_variable(const char* name) {
  const auto value = environment(name);
  if (!value) return std::nullopt;
  return expand_variables(expand_home(*value));
}

bool switch_variable(const char* name) {
  const std::string value = ascii_lower(environment(name).value_or(""));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

double seconds_variable(const char* name) {
  constexpr double kDefault = 10;
  constexpr double kLongest = 24 * 60 * 60;
  const auto text = environment(name);
  if (!text) return kDefault;
  const double seconds = to_number<double>(*text).value_or(0);
  if (!(seconds > 0)) {
    throw error("{} is '{}'", name, *text).cure("set it to a positive number of seconds");
  }
  return std::min(seconds, kLongest);
}

Choice<fs::path> hub_home() {
  if (const auto home = path_variable("HF_HOME")) return {*home, "HF_HOME"};
  if (const auto caches = path_variable("XDG_CACHE_HOME")) {
    return {*caches / "huggingface", "XDG_CACHE_HOME"};
  }
  return {user_home() / ".cache/huggingface", "the default; HF_HOME moves it"};
}

fs::path token_path() {
  return path_variable("HF_TOKEN_PATH").value_or(hub_home().value / "token");
}

Choice<std::string> stored_token() {
  if (switch_variable("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return {};
  for (const char* name : {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}) {
    if (const auto token = environment(name)) return {*token, name};
  }
  const fs::path path = token_path();
  // A shared HF_HOME may hold a token that is another user's to read.
  if (access(path.c_str(), R_OK) != 0) return {};
  return {read_file(path), path.string()};
}

}  // namespace

Choice<std::string> cache_folder() {
  for (const char* name : {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}) {
    if (const auto folder = path_variable(name)) return {folder->string(), name};
  }
  const Choice<fs::path> home = hub_home();
  return {(home.value / "hub").string(), home.reason};
}

std::optional<std::string> offline_variable() {
  for (const char* name : {"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}) {
    if (switch_variable(name)) return name;
    if (environment(name)) break;
  }
  return std::nullopt;
}

bool is_printable_token(std::string_view token) {
  return std::ranges::all_of(token, [](unsigned char c) { return c > ' ' && c <= '~'; });
}

ClientConfig ClientConfig::from_environment() {
  std::string endpoint = environment("HF_ENDPOINT").value_or("https://huggingface.co");
  endpoint.erase(endpoint.find_last_not_of('/') + 1);

  const Choice<std::string> stored = stored_token();
  const std::string token(trim(stored.value));
  if (!is_printable_token(token)) {
    throw error("the token in {} has a space, a line break or a character beyond ASCII",
                stored.reason)
        .cure("copy it again from the hub's settings");
  }
  return {.endpoint = endpoint,
          .token = token,
          .token_source = stored.reason,
          .token_file = stored.reason == token_path() ? token_path() : fs::path(),
          .metadata_seconds = seconds_variable("HF_HUB_ETAG_TIMEOUT"),
          .stall_seconds = seconds_variable("HF_HUB_DOWNLOAD_TIMEOUT")};
}

}  // namespace kbit::hub
