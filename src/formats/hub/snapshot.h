// Serves a model's files from the hub cache, and downloads those that are missing.
#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "formats/hub/cache.h"
#include "formats/hub/client.h"

namespace kbit::hub {

/// A hub model at one commit, whose files enter the cache as they are asked for. Thread-safe.
class Snapshot {
 public:
  /// Resolves `revision` to a commit. `model` must be a valid id.
  Snapshot(std::string model, std::string revision);

  const std::string& commit() const { return commit_; }
  /// Where neither the cache nor the hub can tell, a file that is not cached counts as absent.
  bool has(const std::string& file);
  bool is_cached(const std::string& file) const;
  /// Returns the path of `file` in the hub cache, downloading it if it is missing or has the wrong
  /// size.
  fs::path fetch(const std::string& file);
  /// Returns where `file` is, or would be, in the hub cache.
  fs::path path_of(const std::string& file) const { return cache_.snapshot(commit_) / file; }
  /// Returns the names of all files if they are known, and otherwise of those that are cached.
  std::vector<std::string> files();
  /// Asks the hub for the names of all files, unless they are known or that has been tried.
  void list_files();

 private:
  Client& client();
  /// Learns the commit and its files from the hub. A brief attempt may fail, with a warning.
  void describe(const std::string& revision, Client::RetryPolicy retry_policy);
  /// Throws unless the hub would deliver the files of this commit.
  void require_access(const ModelDescription& description);
  void describe_if_unlisted();
  void save_metadata() const;

  bool is_known_absent(const std::string& file) const;
  std::optional<std::uint64_t> listed_size(const std::string& file) const;
  std::optional<Blob> locate(const std::string& file);
  void download(const std::string& file, const Blob& blob);

  Error no_such_file(const std::string& file) const;
  Error unavailable(const std::string& file, const Error& obstacle) const;

  std::string model_;
  std::string revision_;
  Cache cache_;
  std::string commit_;
  std::optional<Listing> listing_;
  /// The name of the variable that turns on offline mode, if one is set.
  std::optional<std::string> offline_;
  /// The outcome of asking the hub about the model.
  enum class Contact { untried, answered, failed } contact_ = Contact::untried;
  /// The client is created lazily, so that a run without requests never initializes libcurl and
  /// TLS.
  std::optional<Client> client_;
  std::mutex mutex_;
};

}  // namespace kbit::hub
