// One model's folder in the hub cache that huggingface_hub shares. This code makes no requests.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "formats/hub/names.h"

namespace kbit::hub {

/// The arguments become paths, so the caller must have validated them.
class Cache {
 public:
  Cache(fs::path root, const std::string& model);

  const fs::path& root() const { return root_; }
  fs::path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }
  fs::path blob(const std::string& etag) const { return folder_ / "blobs" / etag; }
  fs::path lock(const std::string& etag) const;

  /// The commits that have a snapshot.
  std::vector<std::string> commits() const;
  /// Returns the commit that `revision` last pointed to, if it has a snapshot.
  std::optional<std::string> resolve(const std::string& revision) const;
  std::optional<Listing> listing(const std::string& commit) const;
  bool is_marked_absent(const std::string& commit, const std::string& file) const;
  bool has_unfinished_download() const;

  // These three only save metadata, and do nothing if the hub cache is read-only.
  void save_revision(const std::string& revision, const std::string& commit) const;
  void save_listing(const std::string& commit, const Listing& listing) const;
  void mark_absent(const std::string& commit, const std::string& file) const;

  /// Creates the folders that fetching `file` writes to.
  void prepare(const std::string& commit, const std::string& file) const;
  /// Atomically links a finished blob into the snapshot as `file`.
  void link(const std::string& commit, const std::string& file, const std::string& etag) const;

 private:
  fs::path root_;
  fs::path folder_;
};

/// The ids of the models under `root`.
std::vector<std::string> cached_models(const fs::path& root);
/// Returns the id of the model whose snapshot contains `path`, if any.
std::optional<std::string> model_that_holds(const fs::path& path);

/// Returns the size of a regular file, following links, or nothing if there is none.
std::optional<std::uint64_t> size_on_disk(const fs::path& path);

}  // namespace kbit::hub
