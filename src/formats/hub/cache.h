// One model's folder in huggingface_hub's cache. Knows nothing of the network.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "formats/hub/names.h"

namespace kbit::hub {

/// Arguments become paths, so the caller has validated them.
class Cache {
 public:
  Cache(fs::path root, const std::string& model);

  const fs::path& root() const { return root_; }
  fs::path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }
  fs::path blob(const std::string& etag) const { return folder_ / "blobs" / etag; }
  fs::path lock(const std::string& etag) const;

  /// The commits that have a snapshot.
  std::vector<std::string> commits() const;
  /// The commit that `revision` stood for when last seen, if it has a snapshot.
  std::optional<std::string> resolve(const std::string& revision) const;
  std::optional<Listing> listing(const std::string& commit) const;
  bool is_marked_absent(const std::string& commit, const std::string& file) const;
  bool has_unfinished_download() const;

  // These three only keep notes, and do nothing in a cache that cannot be written.
  void save_revision(const std::string& revision, const std::string& commit) const;
  void save_listing(const std::string& commit, const Listing& listing) const;
  void mark_absent(const std::string& commit, const std::string& file) const;

  /// Creates the folders that fetching `file` writes to.
  void prepare(const std::string& commit, const std::string& file) const;
  /// Makes a finished blob appear in the snapshot as `file`, in one step.
  void link(const std::string& commit, const std::string& file, const std::string& etag) const;

 private:
  fs::path root_;
  fs::path folder_;
};

/// The ids of the models under `root`.
std::vector<std::string> cached_models(const fs::path& root);
/// The id of the model in whose snapshot `path` lies, if it does.
std::optional<std::string> model_that_holds(const fs::path& path);

/// The size of a regular file, through links. Nothing if there is none.
std::optional<std::uint64_t> size_on_disk(const fs::path& path);

}  // namespace kbit::hub
