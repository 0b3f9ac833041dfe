#include "formats/hub/snapshot.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "formats/file_checks.h"
#include "formats/hub/file_lock.h"

namespace kbit::hub {

Snapshot::Snapshot(std::string model, std::string revision)
    : model_(std::move(model)),
      revision_(std::move(revision)),
      cache_(cache_folder().value, model_),
      offline_(offline_variable()) {
  if (!is_inner_path(revision_)) {
    throw error("'{}' cannot be a revision", revision_).cure("give a branch, a tag or a commit");
  }
  if (const auto cached = cache_.resolve(revision_)) {
    commit_ = *cached;
    listing_ = cache_.listing(commit_);
    if (!offline_ && revision_ != commit_) describe(revision_, Client::RetryPolicy::brief);
  } else if (offline_) {
    throw error("{} is not a folder, its revision '{}' is not cached in {}, and {} is set", model_,
                revision_, cache_.root().string(), *offline_)
        .cure("unset {} to download it, or check the name and HF_HOME", *offline_);
  } else {
    describe(revision_, Client::RetryPolicy::full);
  }
}

Client& Snapshot::client() {
  KBIT_CHECK(!offline_);
  if (!client_) client_.emplace(ClientConfig::from_environment());
  return *client_;
}

void Snapshot::describe(const std::string& revision, Client::RetryPolicy retry_policy) {
  ModelDescription description;
  try {
    description = client().describe({model_, revision}, retry_policy);
    // Anyone may describe a gated model, so a cached commit is left only for one that can be read.
    if (!commit_.empty() && description.commit != commit_) require_access(description);
  } catch (const Error& failure) {
    if (retry_policy == Client::RetryPolicy::full) throw;
    log::warning("{}; using the cached copy (HF_HUB_OFFLINE=1 skips the attempt)", failure.cause());
    contact_ = Contact::failed;
    return;
  }
  contact_ = Contact::answered;
  if (description.commit != commit_) {
    commit_ = description.commit;
    listing_ = cache_.listing(commit_);
  }
  if (description.listing) {
    // A mirror may leave out sizes that earlier downloads have shown.
    for (auto& [file, size] : *description.listing) {
      if (!size) size = listed_size(file);
    }
    listing_ = std::move(description.listing);
  }
  // A revision may point only to a snapshot that exists. The first download creates it.
  if (cache_.resolve(commit_)) save_metadata();
}

void Snapshot::require_access(const ModelDescription& description) {
  // A gated model's card and licence are public, but never its config or its largest file.
  std::string file = "config.json";
  if (description.listing && !description.listing->empty() && !description.listing->contains(file))
    file = std::ranges::max_element(*description.listing, {}, &Listing::value_type::second)->first;
  client().require_access({model_, description.commit, file});
}

void Snapshot::describe_if_unlisted() {
  if (!listing_ && !offline_ && contact_ == Contact::untried) {
    describe(commit_, Client::RetryPolicy::brief);
  }
}

void Snapshot::list_files() {
  const std::lock_guard lock(mutex_);
  describe_if_unlisted();
}

void Snapshot::save_metadata() const {
  if (listing_) cache_.save_listing(commit_, *listing_);
  if (contact_ == Contact::answered) cache_.save_revision(revision_, commit_);
}

bool Snapshot::is_known_absent(const std::string& file) const {
  return listing_ ? !listing_->contains(file) : cache_.is_marked_absent(commit_, file);
}

std::optional<std::uint64_t> Snapshot::listed_size(const std::string& file) const {
  return listing_ && listing_->contains(file) ? listing_->at(file) : std::nullopt;
}

std::optional<Blob> Snapshot::locate(const std::string& file) {
  std::optional<Blob> blob = client().locate({model_, commit_, file}, listed_size(file));
  if (!blob && !listing_) cache_.mark_absent(commit_, file);
  return blob;
}

bool Snapshot::is_cached(const std::string& file) const {
  return size_on_disk(path_of(file)).has_value();
}

bool Snapshot::has(const std::string& file) {
  const std::lock_guard lock(mutex_);
  if (is_cached(file)) return true;
  if (is_known_absent(file)) return false;
  describe_if_unlisted();
  if (listing_) return listing_->contains(file);
  if (contact_ == Contact::answered) return locate(file).has_value();

  // A link without its blob shows that the model has the file.
  std::error_code ignored;
  if (fs::is_symlink(path_of(file), ignored)) return true;
  if (cache_.has_unfinished_download()) {
    log::warning("assuming that {} has no {}, though a download of this model was left unfinished",
                 model_, file);
  }
  return false;
}

fs::path Snapshot::fetch(const std::string& file) {
  const std::lock_guard lock(mutex_);
  fs::path path = path_of(file);
  const std::optional<std::uint64_t> size = size_on_disk(path);
  if (size) {
    const std::uint64_t expected = listed_size(file).value_or(*size);
    if (*size == expected) {
      // A host that was killed while another finished the download has left its partial file.
      std::error_code no_link;
      const fs::path link = fs::read_symlink(path, no_link);
      if (!no_link) remove_stale_partial_files(cache_.blob(link.filename()));
      return path;
    }
    const std::string damage =
        fmt::format("{} is {}: it has {} bytes, and should have {}", path.string(),
                    *size < expected ? "cut short" : "too long", *size, expected);
    if (offline_) throw Error(damage, fmt::format("unset {} to fetch it again", *offline_));
    log::warning("{}; fetching it again", damage);
  } else if (is_known_absent(file)) {
    throw no_such_file(file);
  } else if (offline_) {
    throw unavailable(file, error("{} is set", *offline_).cure("unset it to download the file"));
  }

  std::optional<Blob> blob;
  try {
    blob = locate(file);
  } catch (const Error& failure) {
    if (size || contact_ == Contact::answered) throw;
    throw unavailable(file, failure);
  }
  if (!blob) throw no_such_file(file);

  cache_.prepare(commit_, file);
  // The listing is saved first, so that an offline run can tell what an interrupted download
  // missed.
  if (listing_) (*listing_)[file] = blob->size;
  save_metadata();
  download(file, *blob);
  return path;
}

void Snapshot::download(const std::string& file, const Blob& blob) {
  const FileLock lock(cache_.lock(blob.etag), "downloading " + file);
  // Another process may have fetched the file meanwhile, and another commit may share its blob.
  if (size_on_disk(path_of(file)) == blob.size) return;
  const fs::path target = cache_.blob(blob.etag);
  if (size_on_disk(target) != blob.size) {
    constexpr std::uint64_t kWorthANotice = 10'000'000;
    log::write(blob.size >= kWorthANotice ? LogLevel::info : LogLevel::debug,
               fmt::format("Downloading {} of {} ({})", file, model_, format_bytes(blob.size)));
    PartialBlob partial(target, blob, file);
    const auto attempt = [&] {
      client().download({model_, commit_, file}, partial);
      return partial.finish();
    };
    if (!attempt()) {
      log::warning("{} does not match its checksum; downloading it again", file);
      if (!attempt()) {
        throw error("{} of {} arrived twice without matching its checksum {}", file, model_,
                    blob.etag)
            .cure("check the proxy, or the mirror in HF_ENDPOINT, and try again");
      }
    }
  }
  remove_stale_partial_files(target);
  cache_.link(commit_, file, blob.etag);
}

std::vector<std::string> Snapshot::files() {
  const std::lock_guard lock(mutex_);
  std::vector<std::string> names;
  if (!listing_) {
    const fs::path folder = cache_.snapshot(commit_);
    std::error_code failure;
    for (fs::recursive_directory_iterator entry(folder, failure), end; entry != end;
         entry.increment(failure)) {
      if (entry->is_regular_file(failure))
        names.push_back(entry->path().lexically_relative(folder));
    }
    std::ranges::sort(names);
    return names;
  }
  names.reserve(listing_->size());
  for (const auto& [file, size] : *listing_) names.push_back(file);
  return names;
}

Error Snapshot::no_such_file(const std::string& file) const {
  return error("{} has no {} at revision '{}'", model_, file, revision_)
      .cure("check on the hub that it is a complete transformers checkpoint");
}

Error Snapshot::unavailable(const std::string& file, const Error& obstacle) const {
  std::string cure = obstacle.cure();
  // An interrupted update leaves the revision at a commit that has fewer files than the last one.
  for (const std::string& other : cache_.commits()) {
    if (other != commit_ && size_on_disk(cache_.snapshot(other) / file)) {
      cure += format_message("; --revision {} has it cached", other);
      break;
    }
  }
  return error("{} is not in the cached copy of {} at {}, and {}", file, model_,
               cache_.snapshot(commit_).string(), obstacle.cause())
      .cure("{}", cure);
}

}  // namespace kbit::hub
