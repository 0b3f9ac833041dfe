#pragma once

#include <cstddef>
#include <cstdint>
#include <ctime>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace kbit {

namespace fs = std::filesystem;

/// The size limit for files that are read whole. The largest tokenizers are an eighth of it.
inline constexpr size_t kMaxFileBytes = 256'000'000;

void require_at_most(size_t bytes, size_t most_bytes, std::string_view name);

/// Owns an open file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  /// Calls open(2), and throws an Error that names the file if that fails.
  static Descriptor open(const fs::path& path, int flags);
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int get() const { return number_; }
  /// Reads to the end of the file. `name` appears in error messages.
  std::string read_all(std::string_view name, size_t most_bytes = kMaxFileBytes) const;
  void write_all(std::span<const std::byte> bytes, std::string_view name) const;

 private:
  int number_;
};

/// Reads all of a file or a pipe.
std::string read_file(const fs::path& path, size_t most_bytes = kMaxFileBytes);

/// A read-only memory-mapped file.
class MappedFile {
 public:
  explicit MappedFile(const fs::path& path);
  /// Wraps a buffer in place of a file, for bytes that had to be rearranged. It stays resident.
  explicit MappedFile(std::vector<std::byte> buffer);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::span<const std::byte> bytes() const { return {data_, size_}; }
  /// Pre-faults `part` of `bytes()` in one call, which is faster than many page faults.
  void populate(std::span<const std::byte> part) const;
  /// Drops `part` from the resident set. It can still be read.
  void release(std::span<const std::byte> part) const;
  /// Copies `part` of `bytes()` without making it resident. Throws if the file was truncated.
  void copy(std::span<const std::byte> part, void* target) const;
  /// Throws if the file has been modified since it was mapped, which changes `bytes()`. Deleting
  /// it, or renaming another file over it, is harmless.
  void require_unchanged() const;

 private:
  void advise(std::span<const std::byte> part, int advice, size_t unit) const;

  fs::path path_;
  Descriptor file_;
  timespec modified_{};
  std::vector<std::byte> buffer_;
  std::byte* data_ = nullptr;
  size_t size_ = 0;
};

/// Writes a file atomically: the bytes go to a temporary file, which `commit` renames.
class AtomicFile {
 public:
  explicit AtomicFile(fs::path path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
  void commit();

 private:
  fs::path path_;
  fs::path temporary_;
  Descriptor file_;
};

/// Throws if the disk of `folder` is known to have less than `bytes` free.
void require_room(const fs::path& folder, std::uint64_t bytes);

/// Writes a whole file through AtomicFile.
void write_file(const fs::path& path, std::string_view content);

}  // namespace kbit
