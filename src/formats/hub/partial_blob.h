#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "base/files.h"
#include "formats/hub/names.h"

struct evp_md_ctx_st;  // NOLINT(readability-identifier-naming): OpenSSL's name

namespace kbit::hub {

/// A partial file that only this process writes, since locks may not reach other hosts.
///
///   ETAG.HOST-PID-RANDOM.incomplete   while it has an owner
///   ETAG.incomplete                   once the owner has given it up, as huggingface_hub names it
///
/// It changes hands by rename(2), which is atomic on network file systems too.
class PartialFile {
 public:
  /// Takes over the longest abandoned partial file of `blob`, and removes the other abandoned ones.
  explicit PartialFile(const fs::path& blob);
  PartialFile(const PartialFile&) = delete;
  PartialFile& operator=(const PartialFile&) = delete;
  /// Leaves any remaining partial file for the next download to resume.
  ~PartialFile();

  const fs::path& path() const { return path_; }

 private:
  fs::path blob_;
  fs::path path_;
};

/// Removes the abandoned partial files of a blob that has arrived whole.
void remove_stale_partial_files(const fs::path& blob);

/// A blob that is being downloaded, and hashed as it grows. Its bytes survive an exception or the
/// process, and the next PartialBlob with the same target resumes from them.
class PartialBlob {
 public:
  /// Throws if the disk has no room for the rest. `name` is for messages.
  PartialBlob(fs::path target, Blob blob, std::string_view name);

  std::uint64_t size() const { return size_; }
  std::uint64_t full_size() const { return blob_.size; }

  void append(std::string_view bytes);
  void restart();
  /// Renames the file to the target if its size and checksum are right, and otherwise restarts it.
  bool finish();

 private:
  void start_digest();
  void hash_existing(std::string_view name);
  bool digest_matches();

  fs::path target_;
  PartialFile partial_;
  Blob blob_;
  Descriptor file_;
  std::uint64_t size_ = 0;
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> digest_;
};

}  // namespace kbit::hub
