#include "formats/hub/partial_blob.h"

#include <algorithm>
#include <array>
#include <span>
#include <string>
#include <utility>

#include <fcntl.h>
#include <fmt/format.h>
#include <openssl/evp.h>
#include <unistd.h>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/log.h"
#include "base/progress.h"
#include "base/strings.h"
#include "formats/hub/cache.h"

namespace kbit::hub {
namespace {

void require_room(const fs::path& folder, std::uint64_t bytes, std::string_view name) {
  std::error_code failure;
  const fs::space_info space = fs::space(folder, failure);
  // Some network file systems report no capacity at all.
  if (failure || space.capacity == 0 || bytes <= space.free) return;
  throw error("{} needs {}, but the disk of {} has only {} free", name, format_bytes(bytes),
              folder.string(), format_bytes(space.available))
      .cure("make room, or set HF_HUB_CACHE to a folder on another disk");
}

}  // namespace

PartialBlob::PartialBlob(fs::path path, Blob blob, std::string_view name)
    : path_(std::move(path)),
      blob_(std::move(blob)),
      size_(size_on_disk(path_).value_or(0)),
      digest_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  require_room(path_.parent_path(), blob_.size - std::min(size_, blob_.size), name);
  if (!is_sha1(blob_.etag) && !is_sha256(blob_.etag)) {
    log::warning("the hub gives no checksum for {}, so only its size is checked", name);
  }
  file_ = Descriptor::open(path_, O_WRONLY | O_CREAT | O_APPEND);
  if (size_ > blob_.size) {
    restart();
  } else {
    start_digest();
    hash_existing(name);
  }
}

void PartialBlob::start_digest() {
  const bool is_git_hash = is_sha1(blob_.etag);
  KBIT_CHECK(digest_ != nullptr &&
             EVP_DigestInit_ex(digest_.get(), is_git_hash ? EVP_sha1() : EVP_sha256(), nullptr) ==
                 1);
  if (is_git_hash) {
    const std::string prefix = fmt::format("blob {}", blob_.size) + '\0';
    EVP_DigestUpdate(digest_.get(), prefix.data(), prefix.size());
  }
}

void PartialBlob::hash_existing(std::string_view name) {
  constexpr size_t kBand = 8 << 20;
  const MappedFile existing(path_);
  Progress progress(fmt::format("Checking {}", name), size_, Progress::Unit::bytes);
  for (std::span<const std::byte> rest = existing.bytes(); !rest.empty();) {
    check_interrupt();
    const std::span<const std::byte> band = rest.first(std::min(kBand, rest.size()));
    EVP_DigestUpdate(digest_.get(), band.data(), band.size());
    existing.release(band);
    progress.advance(band.size());
    rest = rest.subspan(band.size());
  }
}

void PartialBlob::append(std::string_view bytes) {
  file_.write_all(std::as_bytes(std::span(bytes)), path_.string());
  EVP_DigestUpdate(digest_.get(), bytes.data(), bytes.size());
  size_ += bytes.size();
}

void PartialBlob::restart() {
  if (ftruncate(file_.get(), 0) != 0) throw system_error("cannot write {}", path_.string());
  size_ = 0;
  start_digest();
}

bool PartialBlob::digest_matches() {
  if (!is_sha1(blob_.etag) && !is_sha256(blob_.etag)) return true;
  std::array<unsigned char, EVP_MAX_MD_SIZE> hash{};
  unsigned length = 0;
  KBIT_CHECK(EVP_DigestFinal_ex(digest_.get(), hash.data(), &length) == 1);
  return fmt::format("{:02x}", fmt::join(hash.begin(), hash.begin() + length, "")) == blob_.etag;
}

bool PartialBlob::finish(const fs::path& target) {
  if (size_ != blob_.size || !digest_matches()) {
    restart();
    return false;
  }
  if (fsync(file_.get()) != 0 || rename(path_.c_str(), target.c_str()) != 0) {
    throw system_error("cannot write {}", target.string()).cure("check that its disk has room");
  }
  return true;
}

}  // namespace kbit::hub
