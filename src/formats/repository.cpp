#include "formats/repository.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "formats/file_checks.h"
#include "formats/hub/cache.h"
#include "formats/hub/settings.h"
#include "formats/hub/snapshot.h"
#include "formats/result_files.h"
#include "formats/staging.h"

namespace kbit {
namespace {

void require_inner_path(const std::string& file) {
  if (!is_inner_path(file)) {
    throw error("'{:.200}' is not the name of a file inside a model's folder", file);
  }
}

std::optional<std::string> similar_folder(const std::string& name) {
  fs::path path(name);
  if (!path.has_filename()) path = path.parent_path();
  const fs::path parent = path.parent_path();
  const auto found = nearest(path.filename().string(),
                             names_in(parent.empty() ? "." : parent, fs::file_type::directory));
  return found ? std::optional((parent / *found).string()) : std::nullopt;
}

// `name` was not found, and may be a typo for a folder or for a model in the hub cache.
Error with_suggestion(const Error& failure, const std::string& name) {
  std::optional<std::string> similar = similar_folder(name);
  if (!similar) similar = nearest(name, hub::cached_models(hub::cache_folder().value));
  if (!similar || *similar == name) return failure;
  return Error(failure.cause(),
               fmt::format("{} (a similar name on this machine is {})", failure.cure(), *similar));
}

bool is_model_folder(const std::string& name) {
  std::error_code failure;
  const fs::file_status status = fs::status(name, failure);
  if (fs::is_directory(status)) return true;
  if (failure == std::errc::permission_denied && !hub::is_model_id(name)) {
    throw error("cannot open {}: {}", name, failure.message()).cure("check its permissions");
  }
  if (!fs::exists(status)) return false;
  if (name.ends_with(".gguf")) {
    throw error("{} is a GGUF file, and kbit reads safetensors checkpoints", name)
        .cure("give the hub id or the folder of the model that it was made from");
  }
  const fs::path parent = fs::path(name).parent_path();
  throw error("{} is a file, but a model is a folder", name)
      .cure("give the folder that holds config.json and the weights, such as {}",
            parent.empty() ? "." : parent.string());
}

std::optional<fs::path> find_in_folder(const fs::path& path) {
  std::error_code failure;
  if (fs::symlink_status(path, failure).type() == fs::file_type::not_found) return std::nullopt;
  if (!fs::is_regular_file(path, failure)) {
    throw error("cannot read {}: {}", path.string(),
                failure ? failure.message() : "it is not a regular file")
        .cure("check its permissions, and if it is a link, what it points to");
  }
  reject_lfs_pointer(path);
  return path;
}

}  // namespace

Repository::Repository(std::string name, std::shared_ptr<hub::Snapshot> snapshot)
    : name_(std::move(name)), snapshot_(std::move(snapshot)) {}

Repository Repository::open(const std::string& name, const std::string& revision) {
  const std::string wanted = revision.empty() ? hub::kDefaultRevision : revision;
  if (is_model_folder(name)) {
    finish_publishing(name);
    if (wanted != hub::kDefaultRevision) {
      log::warning("{} is a folder, so the revision '{}' has no effect", name, revision);
    }
    return {name, nullptr};
  }
  try {
    if (!hub::is_model_id(name)) {
      throw error("there is no folder '{}'", name)
          .cure("check the path, or give a hub id in the form ORGANIZATION/NAME");
    }
    return {name, std::make_shared<hub::Snapshot>(name, wanted)};
  } catch (const Error& failure) {
    throw with_suggestion(failure, name);
  }
}

Repository Repository::overlaid_with(const Repository& other,
                                     std::function<bool(std::string_view)> is_replaced) const {
  KBIT_CHECK(overlay_ == nullptr);
  Repository result = *this;
  result.overlay_ = std::make_shared<Repository>(other);
  result.is_replaced_ = std::move(is_replaced);
  return result;
}

std::optional<Repository> Repository::underneath() const {
  return overlay_ ? std::optional(Repository(name_, snapshot_)) : std::nullopt;
}

std::optional<std::string> Repository::commit() const {
  return snapshot_ ? std::optional(snapshot_->commit()) : std::nullopt;
}

std::optional<fs::path> Repository::find(const std::string& file) const {
  if (is_overlaid(file)) return overlay_->find(file);
  require_inner_path(file);
  if (!snapshot_) return find_in_folder(fs::path(name_) / file);
  return snapshot_->has(file) ? std::optional(snapshot_->fetch(file)) : std::nullopt;
}

fs::path Repository::require(const std::string& file) const {
  if (is_overlaid(file)) return overlay_->require(file);
  require_inner_path(file);
  if (snapshot_) return snapshot_->fetch(file);
  if (const auto path = find(file)) return *path;
  throw error("{} does not exist", (fs::path(name_) / file).string())
      .cure("check that {} is a model's folder, and that it was copied whole", name_);
}

bool Repository::has(const std::string& file) const {
  if (is_overlaid(file)) return overlay_->has(file);
  require_inner_path(file);
  return snapshot_ ? snapshot_->has(file) : find(file).has_value();
}

bool Repository::needs_download(const std::string& file) const {
  if (is_overlaid(file)) return overlay_->needs_download(file);
  return has(file) && snapshot_ && !snapshot_->is_cached(file);
}

std::vector<std::string> Repository::files() const {
  std::vector<std::string> names =
      snapshot_ ? snapshot_->files() : names_in(name_, fs::file_type::regular);
  // This is the only subfolder that belongs to a model.
  if (!snapshot_) {
    const fs::path templates = "additional_chat_templates";
    for (const std::string& name : names_in(name_ / templates, fs::file_type::regular))
      names.push_back(templates / name);
    std::ranges::sort(names);
  }
  if (!overlay_) return names;
  std::erase_if(names, is_replaced_);
  for (const std::string& name : overlay_->files()) {
    if (is_replaced_(name)) names.push_back(name);
  }
  std::ranges::sort(names);
  return names;
}

std::vector<fs::path> Repository::local_paths() const {
  std::vector<fs::path> paths = overlay_ ? overlay_->local_paths() : std::vector<fs::path>();
  if (!snapshot_) {
    const std::vector<std::string> all = Repository(name_, nullptr).files();
    const std::set<std::string> own = result_files(name_, {all.begin(), all.end()});
    for (const std::string& file : all) {
      if (own.contains(file) || is_model_file_name(*fs::path(file).begin()))
        paths.push_back(fs::path(name_) / file);
    }
    return paths;
  }
  for (const std::string& file : snapshot_->files()) {
    if (snapshot_->is_cached(file)) paths.push_back(snapshot_->fetch(file));
  }
  return paths;
}

}  // namespace kbit
