#include "formats/hub/settings.h"

#include <algorithm>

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

// Expands "~", which no shell has done if the value comes from a Dockerfile or a service's unit.
std::optional<fs::path> path_variable(const char* name) {
  const auto value = environment(name);
  if (value && (*value == "~" || value->starts_with("~/"))) {
    return user_home().string() + value->substr(1);
  }
  return value;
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

Choice<std::string> stored_token() {
  if (switch_variable("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return {};
  for (const char* name : {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}) {
    if (const auto token = environment(name)) return {*token, name};
  }
  const fs::path path = path_variable("HF_TOKEN_PATH").value_or(hub_home().value / "token");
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
  }
  return std::nullopt;
}

ClientConfig ClientConfig::from_environment() {
  std::string endpoint = environment("HF_ENDPOINT").value_or("https://huggingface.co");
  endpoint.erase(endpoint.find_last_not_of('/') + 1);

  const Choice<std::string> stored = stored_token();
  const std::string token(trim(stored.value));
  if (std::ranges::any_of(token, [](unsigned char c) { return c <= ' ' || c > '~'; })) {
    throw error("the token in {} has a space, a line break or a character beyond ASCII",
                stored.reason)
        .cure("copy it again from the hub's settings");
  }
  return {.endpoint = endpoint,
          .token = token,
          .token_source = stored.reason,
          .metadata_seconds = seconds_variable("HF_HUB_ETAG_TIMEOUT"),
          .stall_seconds = seconds_variable("HF_HUB_DOWNLOAD_TIMEOUT")};
}

}  // namespace kbit::hub
