#include "formats/hub/partial_blob.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <random>
#include <span>
#include <string>
#include <utility>

#include <fcntl.h>
#include <fmt/format.h>
#include <openssl/evp.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/log.h"
#include "base/progress.h"
#include "base/strings.h"
#include "formats/file_checks.h"
#include "formats/hub/cache.h"

namespace kbit::hub {
namespace {

void require_room(const fs::path& folder, std::uint64_t bytes, std::string_view name) {
  std::error_code failure;
  const fs::space_info space = fs::space(folder, failure);
  // Some network file systems report no capacity at all. Unlike `available`, `free` includes the
  // blocks that only root may use.
  if (failure || space.capacity == 0 || bytes <= space.free) return;
  throw error("{} needs {}, but the disk of {} has only {} free", name, format_bytes(bytes),
              folder.string(), format_bytes(space.available))
      .cure("make room, or set HF_HUB_CACHE to a folder on another disk");
}

constexpr std::string_view kIncomplete = ".incomplete";

/// Returns an id that is equal for processes that share a kernel and a PID namespace.
const std::string& host_id() {
  static const std::string kHostId = [] {
    std::uint64_t digest = std::random_device()();
    try {
      digest = std::hash<std::string>()(read_file("/proc/sys/kernel/random/boot_id") +
                                        fs::read_symlink("/proc/self/ns/pid").string());
    } catch (const std::runtime_error&) {
      // Without /proc, every other process counts as one on another host.
    }
    return fmt::format("{:016x}", digest);
  }();
  return kHostId;
}

bool is_abandoned(const fs::path& file) {
  // The owner is the part of the name between the etag and ".incomplete".
  const std::string owner = file.stem().extension().string();
  if (owner.empty()) return true;
  if (const std::string here = "." + host_id() + "-"; owner.starts_with(here)) {
    const auto process = to_number<int>(owner.substr(here.size(), owner.rfind('-') - here.size()));
    return process > 0 && kill(*process, 0) != 0 && errno == ESRCH;
  }
  // The limit is twice the longest wait for a retry.
  constexpr std::chrono::minutes kLongestSilence{10};
  std::error_code gone;
  const fs::file_time_type written = fs::last_write_time(file, gone);
  return !gone && fs::file_time_type::clock::now() - written > kLongestSilence;
}

std::vector<fs::path> abandoned_files(const fs::path& blob) {
  const fs::path folder = blob.parent_path();
  const std::string prefix = blob.filename().string() + ".";
  std::vector<fs::path> files;
  for (const std::string& name : names_in(folder, fs::file_type::regular)) {
    if (name.starts_with(prefix) && name.ends_with(kIncomplete) && is_abandoned(folder / name))
      files.push_back(folder / name);
  }
  return files;
}

}  // namespace

PartialFile::PartialFile(const fs::path& blob)
    : blob_(blob),
      path_(fmt::format("{}.{}-{}-{:08x}{}", blob.string(), host_id(), getpid(),
                        std::random_device()(), kIncomplete)) {
  for (const fs::path& other : abandoned_files(blob)) {
    if (size_on_disk(other) > size_on_disk(path_) && access(other.c_str(), R_OK | W_OK) == 0) {
      // The file is touched so that it does not look abandoned under its new name. If the rename
      // fails, another process was quicker.
      utimensat(AT_FDCWD, other.c_str(), nullptr, 0);
      std::ignore = rename(other.c_str(), path_.c_str());
    } else {
      unlink(other.c_str());
    }
  }
}

PartialFile::~PartialFile() {
  const fs::path given_up = fs::path(blob_).concat(kIncomplete);
  if (size_on_disk(path_) > size_on_disk(given_up).value_or(0)) {
    std::ignore = rename(path_.c_str(), given_up.c_str());
  } else {
    unlink(path_.c_str());
  }
}

void remove_stale_partial_files(const fs::path& blob) {
  for (const fs::path& file : abandoned_files(blob)) unlink(file.c_str());
}

PartialBlob::PartialBlob(fs::path target, Blob blob, std::string_view name)
    : target_(std::move(target)),
      partial_(target_),
      blob_(std::move(blob)),
      size_(size_on_disk(partial_.path()).value_or(0)),
      digest_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  require_room(partial_.path().parent_path(), blob_.size - std::min(size_, blob_.size), name);
  if (!is_sha1(blob_.etag) && !is_sha256(blob_.etag)) {
    log::warning("the hub gives no checksum for {}, so only its size is checked", name);
  }
  // Without O_APPEND, a former owner that was only suspended writes the same bytes to the same
  // offsets, and does no harm.
  file_ = Descriptor::open(partial_.path(), O_WRONLY | O_CREAT);
  lseek(file_.get(), static_cast<off_t>(size_), SEEK_SET);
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
  const MappedFile existing(partial_.path());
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
  file_.write_all(std::as_bytes(std::span(bytes)), partial_.path().string());
  EVP_DigestUpdate(digest_.get(), bytes.data(), bytes.size());
  size_ += bytes.size();
}

void PartialBlob::restart() {
  if (ftruncate(file_.get(), 0) != 0)
    throw system_error("cannot write {}", partial_.path().string());
  lseek(file_.get(), 0, SEEK_SET);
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

bool PartialBlob::finish() {
  // The digest covers what was written, so the file must hold no more than that.
  if (size_ != blob_.size || std::cmp_not_equal(lseek(file_.get(), 0, SEEK_END), size_) ||
      !digest_matches()) {
    restart();
    return false;
  }
  if (fsync(file_.get()) != 0)
    throw system_error("cannot write {}", target_.string()).cure("check that its disk has room");
  // Another host may have finished first, and be reading its blob. Over NFS, replacing that would
  // break the reads.
  if (size_on_disk(target_) == blob_.size) {
    unlink(partial_.path().c_str());
  } else if (rename(partial_.path().c_str(), target_.c_str()) != 0) {
    throw system_error("cannot write {}", target_.string()).cure("try again");
  }
  return true;
}

}  // namespace kbit::hub
