// Decides between the cache and the hub.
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
  /// Settles the commit. `model` is a valid id.
  Snapshot(std::string model, std::string revision);

  const std::string& commit() const { return commit_; }
  /// Where neither the cache nor the hub can tell, a file that is not cached counts as absent.
  bool has(const std::string& file);
  bool is_cached(const std::string& file) const;
  /// The path of `file` in the cache, where it is downloaded first if it is missing or of the wrong
  /// size.
  fs::path fetch(const std::string& file);
  std::vector<std::string> files();

 private:
  Client& client();
  /// Learns the commit and its files from the hub. A brief attempt may fail, with a warning.
  void describe(const std::string& revision, Client::RetryPolicy retry_policy);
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
  /// The variable that forbids requests.
  std::optional<std::string> offline_;
  /// What came of asking the hub about the model.
  enum class Contact { untried, answered, failed } contact_ = Contact::untried;
  /// Made for the first request, so that a run without one pays nothing for libcurl and TLS.
  std::optional<Client> client_;
  std::mutex mutex_;
};

}  // namespace kbit::hub
