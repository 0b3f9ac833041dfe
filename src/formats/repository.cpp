#include "formats/repository.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "formats/file_checks.h"
#include "formats/gguf/reader.h"
#include "formats/location.h"
#include "formats/result_files.h"

namespace kbit {
namespace {

void require_inner_path(const std::string& file) {
  if (!is_inner_path(file)) {
    throw error("'{:.200}' is not the name of a file inside a model's folder", file);
  }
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

std::vector<std::string> model_folder_files(const fs::path& folder) {
  std::vector<std::string> names = names_in(folder, fs::file_type::regular);
  // This is the only subfolder that belongs to a model.
  const fs::path templates = "additional_chat_templates";
  for (const std::string& name : names_in(folder / templates, fs::file_type::regular))
    names.push_back(templates / name);
  std::ranges::sort(names);
  return names;
}

/// Returns the paths of a GGUF model's parts, and downloads them if need be.
std::vector<fs::path> fetch_gguf_parts(const Location& location) {
  const auto& [root, snapshot, parts] = location;
  // A missing part is reported before any other is downloaded in vain.
  for (const std::string& part : parts) {
    if (snapshot ? snapshot->has(part) : find_in_folder(fs::path(root) / part).has_value())
      continue;
    throw error("{} lacks {}, a part of a split GGUF file", root, part)
        .cure("all {} parts must be in one folder; download the missing ones", parts.size());
  }
  std::vector<fs::path> paths;
  paths.reserve(parts.size());
  for (const std::string& part : parts)
    paths.push_back(snapshot ? snapshot->fetch(part) : fs::path(root) / part);
  return paths;
}

void require_model_or_adapter(const gguf::Reader& file) {
  const auto says = [&](std::string_view key, std::string_view value) {
    return file.keys().find<std::string_view>(key) == value;
  };
  const bool is_projector = says("general.type", "mmproj") || says("general.architecture", "clip");
  if (!is_projector && !says("general.type", "imatrix")) return;
  throw error("{} is {}, not a language model", file.path().string(),
              is_projector ? "a multimodal projector (mmproj)" : "an importance matrix (imatrix)")
      .cure("give the model's own GGUF file");
}

}  // namespace

struct Repository::State : Location {
  explicit State(Location location) : Location(std::move(location)) {}

  std::mutex mutex;
  std::optional<gguf::Reader> reader;
};

Repository::Repository(std::string name, std::shared_ptr<State> state)
    : name_(std::move(name)), state_(std::move(state)) {}

Repository Repository::open(const std::string& name, const std::string& revision) {
  return {name, std::make_shared<State>(Location::of(name, revision))};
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
  return overlay_ ? std::optional(Repository(name_, state_)) : std::nullopt;
}

std::string Repository::absolute_name() const {
  // The file's own link is not followed, since its name leads to the other parts.
  const fs::path root = state_->snapshot ? fs::path(state_->root) : fs::canonical(state_->root);
  return is_gguf() ? root / state_->gguf_parts.front() : root;
}

std::optional<std::string> Repository::commit() const {
  return state_->snapshot ? std::optional(state_->snapshot->commit()) : std::nullopt;
}

bool Repository::is_gguf() const {
  return !state_->gguf_parts.empty();
}

const gguf::Reader& Repository::gguf() const {
  KBIT_CHECK(is_gguf());
  const std::lock_guard lock(state_->mutex);
  if (!state_->reader) state_->reader.emplace(fetch_gguf_parts(*state_));
  require_model_or_adapter(*state_->reader);
  return *state_->reader;
}

std::optional<fs::path> Repository::find(const std::string& file) const {
  if (is_overlaid(file)) return overlay_->find(file);
  require_inner_path(file);
  if (is_gguf()) return std::nullopt;
  if (!state_->snapshot) return find_in_folder(fs::path(state_->root) / file);
  return state_->snapshot->has(file) ? std::optional(state_->snapshot->fetch(file)) : std::nullopt;
}

fs::path Repository::require(const std::string& file) const {
  if (is_overlaid(file)) return overlay_->require(file);
  require_inner_path(file);
  if (is_gguf()) {
    throw error("{} is a GGUF file, so it has no {}", name_, file)
        .cure("give a folder or a hub id that has one");
  }
  if (state_->snapshot) return state_->snapshot->fetch(file);
  if (const auto path = find(file)) return *path;
  throw error("{} does not exist", (fs::path(state_->root) / file).string())
      .cure("check that {} is a model's folder, and that it was copied whole", name_);
}

bool Repository::has(const std::string& file) const {
  if (is_overlaid(file)) return overlay_->has(file);
  require_inner_path(file);
  return state_->snapshot && !is_gguf() ? state_->snapshot->has(file) : find(file).has_value();
}

bool Repository::needs_download(const std::string& file) const {
  if (is_overlaid(file)) return overlay_->needs_download(file);
  return has(file) && state_->snapshot && !state_->snapshot->is_cached(file);
}

std::vector<std::string> Repository::files() const {
  std::vector<std::string> names;
  if (!is_gguf())
    names = state_->snapshot ? state_->snapshot->files() : model_folder_files(state_->root);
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
  const fs::path root = state_->root;
  if (const auto& snapshot = state_->snapshot) {
    for (const std::string& file : snapshot->files()) {
      if (snapshot->is_cached(file)) paths.push_back(snapshot->path_of(file));
    }
  } else if (is_gguf()) {
    for (const std::string& part : state_->gguf_parts) paths.push_back(root / part);
  } else {
    const std::vector<std::string> all = model_folder_files(root);
    const std::set<std::string> own = result_files(root, {all.begin(), all.end()});
    for (const std::string& file : all) {
      if (own.contains(file) || is_model_file_name(*fs::path(file).begin()))
        paths.push_back(root / file);
    }
  }
  return paths;
}

}  // namespace kbit
