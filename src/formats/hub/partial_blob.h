#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "base/files.h"
#include "formats/hub/names.h"

struct evp_md_ctx_st;  // NOLINT(readability-identifier-naming): OpenSSL's name

namespace kbit::hub {

/// A blob on its way into the cache, hashed as it grows. What arrived outlives an exception or the
/// process, and the next PartialBlob at the same path carries on from it.
class PartialBlob {
 public:
  /// Throws if the disk has no room for the rest. `name` is for messages.
  PartialBlob(fs::path path, Blob blob, std::string_view name);

  std::uint64_t size() const { return size_; }
  std::uint64_t full_size() const { return blob_.size; }

  void append(std::string_view bytes);
  void restart();
  /// Renames the file to `target` if its size and checksum are right, and otherwise restarts it.
  bool finish(const fs::path& target);

 private:
  void start_digest();
  void hash_existing(std::string_view name);
  bool digest_matches();

  fs::path path_;
  Blob blob_;
  Descriptor file_;
  std::uint64_t size_ = 0;
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> digest_;
};

}  // namespace kbit::hub
