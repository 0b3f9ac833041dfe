#include "train/report/hub_push.h"

#include <limits>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "kbit/runtime.h"
#include "train/report/integration.h"

namespace kbit {
namespace {

constexpr double kHubSeconds = 180;

Json call_hub(std::string_view method, const Json& arguments, double seconds) {
  train::Integration hub("hub");
  hub.receive(kHubSeconds);
  hub.send(method, arguments);
  return hub.receive(seconds);
}

std::string default_repository(const fs::path& output) {
  fs::path path = fs::absolute(output).lexically_normal();
  if (!path.has_filename()) path = path.parent_path();
  return path.extension() == ".gguf" ? path.stem() : path.filename();
}

}  // namespace

HubPush::HubPush(const PushOptions& options, const fs::path& output)
    : is_private_(options.hub_private_repo.value_or(true)) {
  if (!options.push_to_hub) return;
  const std::string id =
      options.hub_model_id.empty() ? default_repository(output) : options.hub_model_id;
  Json found;
  try {
    found = call_hub("check", {{"repository", id}}, kHubSeconds);
  } catch (const Error& failure) {
    throw Error(format_message("cannot push to {}: {}", id, failure.cause()),
                failure.cure().empty() ? format_message("check --hub-model-id and the connection")
                                       : failure.cure());
  }
  repository_ = found.at("id");
  const bool is_public = found.at("is_public");
  // A config file may have asked for the push, so the user hears of it before the work starts.
  if (!is_private_) {
    log::warning("the result will be pushed to {}, which is public if it is new", repository_);
    return;
  }
  if (!is_public) {
    log::info("the result will be pushed to the private repository {}", repository_);
    return;
  }
  if (options.hub_private_repo) {
    throw error("{} exists and is public, which contradicts --hub-private-repo", repository_)
        .cure("make it private on the hub, or choose another --hub-model-id");
  }
  log::warning("{} exists and is public, so anyone can read what is pushed there", repository_);
}

std::string HubPush::upload(const fs::path& folder, const std::set<std::string>& names) const {
  if (!is_wanted()) return {};
  log::info("pushing to {}", repository_);
  try {
    return call_hub("upload",
                    {{"repository", repository_},
                     {"private", is_private_},
                     {"folder", fs::absolute(folder).string()},
                     {"names", names},
                     {"message", fmt::format("Upload with kbit {}", version())},
                     {"shows_progress", log::on_terminal() && log::enabled(LogLevel::info)}},
                    std::numeric_limits<double>::infinity());
  } catch (const Error& failure) {
    throw Error(format_message("the result is complete in {}, but was not pushed to {}: {}",
                               folder.string(), repository_, failure.cause()),
                failure.cure());
  }
}

std::set<std::string> entry_names(const fs::path& folder) {
  std::set<std::string> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder))
    names.insert(entry.path().filename());
  return names;
}

}  // namespace kbit
