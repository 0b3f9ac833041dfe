#include "formats/hub/cache.h"

#include <algorithm>
#include <random>
#include <string_view>
#include <utility>

#include <nlohmann/json.hpp>
#include <unistd.h>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "formats/file_checks.h"

namespace kbit::hub {
namespace {

constexpr std::string_view kModelPrefix = "models--";
// huggingface_hub's file listings hold hashes that it relies on and that the hub does not send us.
// So kbit writes its listings, in the same form without the hashes, to a separate folder.
constexpr const char* kTheirListings = "trees";
constexpr const char* kOurListings = ".kbit";
constexpr int kListingVersion = 1;

std::string folder_name_of(std::string model) {
  if (const size_t slash = model.find('/'); slash != model.npos) model.replace(slash, 1, "--");
  return std::string(kModelPrefix) + model;
}

std::optional<std::string> model_of(const std::string& folder_name) {
  if (!folder_name.starts_with(kModelPrefix)) return std::nullopt;
  std::string model = folder_name.substr(kModelPrefix.size());
  if (const size_t dashes = model.find("--"); dashes != model.npos) model.replace(dashes, 2, "/");
  return model;
}

// Returns an empty string if the file is absent or unreadable.
std::string read_metadata(const fs::path& path) {
  return size_on_disk(path) && access(path.c_str(), R_OK) == 0 ? read_file(path) : "";
}

void write_metadata(const fs::path& path, std::string_view content) {
  if (size_on_disk(path) && read_metadata(path) == content) return;
  try {
    std::error_code reported_by_the_write;
    fs::create_directories(path.parent_path(), reported_by_the_write);
    write_file(path, content);
  } catch (const Error& failure) {
    log::debug("{}", failure.cause());
  }
}

std::optional<Listing> read_listing(const fs::path& path) {
  const auto json = nlohmann::json::parse(read_metadata(path), nullptr, /*allow_exceptions=*/false);
  const auto version = json.find("format_version");
  const auto files = json.find("files");
  if (version == json.end() || *version != kListingVersion || files == json.end() ||
      !files->is_object()) {
    return std::nullopt;
  }
  Listing listing;
  for (const auto& file : files->items()) {
    std::optional<std::uint64_t>& known = listing[file.key()];
    const auto size = file.value().find("size");
    if (size != file.value().end() && size->is_number_unsigned())
      known = size->get<std::uint64_t>();
  }
  return listing;
}

Error unwritable_cache(const fs::path& path, const std::error_code& failure) {
  return error("cannot write {} in the hub's cache: {}", path.string(), failure.message())
      .cure("set HF_HUB_CACHE to a folder that is writable and has room");
}

}  // namespace

Cache::Cache(fs::path root, const std::string& model)
    : root_(std::move(root)), folder_(root_ / folder_name_of(model)) {}

fs::path Cache::lock(const std::string& etag) const {
  return root_ / ".locks" / folder_.filename() / (etag + ".lock");
}

std::vector<std::string> Cache::commits() const {
  return names_in(folder_ / "snapshots", fs::file_type::directory);
}

std::optional<std::string> Cache::resolve(const std::string& revision) const {
  std::string commit(is_sha1(revision) ? revision
                                       : trim(read_metadata(folder_ / "refs" / revision)));
  std::error_code ignored;
  if (!is_sha1(commit) || !fs::is_directory(snapshot(commit), ignored)) return std::nullopt;
  return commit;
}

std::optional<Listing> Cache::listing(const std::string& commit) const {
  std::optional<Listing> ours = read_listing(folder_ / kOurListings / (commit + ".json"));
  std::optional<Listing> theirs = read_listing(folder_ / kTheirListings / (commit + ".json"));
  if (!theirs) return ours;
  if (ours) theirs->merge(*ours);
  return theirs;
}

bool Cache::is_marked_absent(const std::string& commit, const std::string& file) const {
  return size_on_disk(folder_ / ".no_exist" / commit / file).has_value();
}

bool Cache::has_unfinished_download() const {
  return std::ranges::any_of(names_in(folder_ / "blobs", fs::file_type::regular),
                             [](const std::string& name) { return name.ends_with(".incomplete"); });
}

void Cache::save_revision(const std::string& revision, const std::string& commit) const {
  if (revision != commit) write_metadata(folder_ / "refs" / revision, commit);
}

void Cache::save_listing(const std::string& commit, const Listing& listing) const {
  nlohmann::json files = nlohmann::json::object();
  for (const auto& [file, size] : listing) {
    files[file] = nlohmann::json::object();
    if (size) files[file]["size"] = *size;
  }
  const nlohmann::json json = {{"format_version", kListingVersion}, {"files", std::move(files)}};
  write_metadata(folder_ / kOurListings / (commit + ".json"), json.dump());
}

void Cache::mark_absent(const std::string& commit, const std::string& file) const {
  write_metadata(folder_ / ".no_exist" / commit / file, "");
}

void Cache::prepare(const std::string& commit, const std::string& file) const {
  for (const fs::path& path : {lock("any"), blob("any"), snapshot(commit) / file}) {
    const fs::path folder = path.parent_path();
    std::error_code failure;
    fs::create_directories(folder, failure);
    if (!failure && access(folder.c_str(), W_OK) != 0) failure = {errno, std::generic_category()};
    if (failure) throw unwritable_cache(folder, failure);
  }
}

void Cache::link(const std::string& commit, const std::string& file,
                 const std::string& etag) const {
  const fs::path path = snapshot(commit) / file;
  // A link's target is only text, so it can be made among the blobs and moved into place.
  const fs::path fresh = blob(fmt::format("{}.{:08x}.tmp", etag, std::random_device()()));
  std::error_code failure;
  fs::create_symlink(blob(etag).lexically_relative(path.parent_path()), fresh, failure);
  const bool has_no_links = failure == std::errc::operation_not_permitted ||
                            failure == std::errc::operation_not_supported ||
                            failure == std::errc::function_not_supported;
  if (!failure || has_no_links) fs::rename(has_no_links ? blob(etag) : fresh, path, failure);
  if (failure) {
    unlink(fresh.c_str());
    throw unwritable_cache(path, failure);
  }
}

std::vector<std::string> cached_models(const fs::path& root) {
  std::vector<std::string> models;
  for (const std::string& name : names_in(root, fs::file_type::directory)) {
    if (auto model = model_of(name)) models.push_back(std::move(*model));
  }
  return models;
}

std::optional<std::string> model_that_holds(const fs::path& path) {
  std::optional<std::string> model;
  for (const fs::path& part : path) {
    if (model && part == "snapshots") return model;
    model = model_of(part.string());
  }
  return std::nullopt;
}

std::optional<std::uint64_t> size_on_disk(const fs::path& path) {
  std::error_code failure;
  const std::uint64_t size = fs::file_size(path, failure);
  return failure ? std::nullopt : std::optional(size);
}

}  // namespace kbit::hub
