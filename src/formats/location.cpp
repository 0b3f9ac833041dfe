#include "formats/location.h"

#include <algorithm>
#include <optional>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "formats/file_checks.h"
#include "formats/gguf/file_names.h"
#include "formats/hub/cache.h"
#include "formats/hub/settings.h"
#include "formats/result_files.h"
#include "formats/staging.h"

namespace kbit {
namespace {

fs::path folder_of(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

std::optional<std::string> similar_path(const std::string& name) {
  fs::path path(name);
  if (!path.has_filename()) path = path.parent_path();
  const auto type = gguf::has_extension(name) ? fs::file_type::regular : fs::file_type::directory;
  const auto found = nearest(path.filename().string(), names_in(folder_of(path), type));
  return found ? std::optional((path.parent_path() / *found).string()) : std::nullopt;
}

// `name` was not found, and may be a typo for a path or for a model in the hub cache.
Error with_suggestion(const Error& failure, const std::string& name) {
  std::optional<std::string> similar = similar_path(name);
  if (!similar) similar = nearest(name, hub::cached_models(hub::cache_folder().value));
  if (!similar || *similar == name) return failure;
  return Error(failure.cause(),
               fmt::format("{} (a similar name on this machine is {})", failure.cure(), *similar));
}

fs::file_status status_of(const std::string& name) {
  std::error_code failure;
  const fs::file_status status = fs::status(name, failure);
  if (failure == std::errc::permission_denied && !hub::is_model_id(name)) {
    throw error("cannot open {}: {}", name, failure.message()).cure("check its permissions");
  }
  return status;
}

/// Returns the parts of the GGUF model that `tag` selects among a repository's `files`. Without a
/// tag, a checkpoint or an adapter in another format comes first.
std::vector<std::string> select_gguf(const std::vector<std::string>& files, std::string_view tag,
                                     const std::string& root) {
  if (tag.empty() && std::ranges::any_of(files, is_entry_point)) return {};
  const std::vector<std::string> models = gguf::models_among(files);
  if (tag.empty() && models.empty()) return {};
  return gguf::parts_of(gguf::choose_model(models, tag, root));
}

Location in_folder(const std::string& folder, std::string_view tag) {
  finish_publishing(folder);
  std::vector<std::string> files = names_in(folder, fs::file_type::regular);
  // Large models are published with a subfolder for each quantization.
  for (const fs::path inner : names_in(folder, fs::file_type::directory)) {
    if (gguf::quantization_in(inner.string()).empty()) continue;
    for (const std::string& file : names_in(folder / inner, fs::file_type::regular))
      files.push_back(inner / file);
  }
  return {folder, nullptr, select_gguf(files, tag, folder)};
}

Location of_file(const fs::path& path) {
  // Ollama and the hub cache store GGUF files under their checksums.
  if (!gguf::has_extension(path.string()) &&
      !(fs::is_regular_file(path) && as_chars(MappedFile(path).bytes()).starts_with("GGUF"))) {
    throw error("{} is a file, but a model is a folder or a GGUF file", path.string())
        .cure("give the folder that holds config.json and the weights, such as {}",
              folder_of(path).string());
  }
  return {folder_of(path), nullptr, gguf::parts_of(path.filename())};
}

std::string without_hub_host(const std::string& name) {
  for (const std::string_view host :
       {"hf.co/", "huggingface.co/", "https://hf.co/", "https://huggingface.co/"}) {
    if (name.starts_with(host)) return name.substr(host.size());
  }
  return name;
}

Location on_hub(const std::string& name, std::string_view tag, const std::string& revision) {
  const bool is_gguf = gguf::has_extension(name) && tag.empty();
  const std::string path = without_hub_host(name);
  // What follows the second slash is a file of the repository.
  const size_t slash = is_gguf ? path.find('/', path.find('/') + 1) : std::string::npos;
  const std::string id = path.substr(0, slash);
  const std::string file = slash != std::string::npos ? path.substr(slash + 1) : "";
  Location location{id};
  try {
    std::error_code absent;
    if (is_gguf && (!hub::is_model_id(id) || fs::is_directory(folder_of(name), absent) ||
                    !(file.empty() || is_inner_path(file)))) {
      throw error("there is no file '{}'", name)
          .cure("check the path, or give a hub model in the form ORGANIZATION/NAME:Q4_K_M");
    }
    if (!hub::is_model_id(id)) {
      throw error("there is no folder '{}'", name)
          .cure("check the path, or give a hub id in the form ORGANIZATION/NAME");
    }
    location.snapshot = std::make_shared<hub::Snapshot>(id, revision);
  } catch (const Error& failure) {
    throw with_suggestion(failure, name);
  }
  hub::Snapshot& snapshot = *location.snapshot;
  if (!file.empty() && snapshot.has(file)) {
    location.gguf_parts = gguf::parts_of(file);
    return location;
  }
  // The hub cache alone may show only some of the choices.
  if (!tag.empty() || !gguf::models_among(snapshot.files()).empty()) snapshot.list_files();
  location.gguf_parts = select_gguf(snapshot.files(), file.empty() ? tag : file, id);
  return location;
}

}  // namespace

Location Location::of(const std::string& name, const std::string& revision) {
  const std::string wanted = revision.empty() ? hub::kDefaultRevision : revision;
  const size_t colon = name.rfind(':');
  const bool has_tag = colon != std::string::npos && !fs::exists(status_of(name)) &&
                       !name.substr(colon).starts_with("://");
  const std::string place = has_tag ? name.substr(0, colon) : name;
  const std::string tag = has_tag ? name.substr(colon + 1) : "";

  const fs::file_status status = status_of(place);
  if (!fs::exists(status)) return on_hub(place, tag, wanted);
  const bool is_folder = fs::is_directory(status);
  if (has_tag && !is_folder)
    throw error("{} is a file, so ':{}' selects nothing", place, tag).cure("drop that");
  Location location = is_folder ? in_folder(place, tag) : of_file(place);
  if (wanted != hub::kDefaultRevision) {
    log::warning("{} is a {}, so the revision '{}' has no effect", place,
                 is_folder ? "folder" : "file", revision);
  }
  return location;
}

}  // namespace kbit
