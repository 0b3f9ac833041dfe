#include "base/files.h"

#include <array>
#include <cstdint>
#include <cstring>
#include <random>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/pages.h"
#include "base/strings.h"

namespace kbit {

void require_at_most(size_t bytes, size_t most_bytes, std::string_view name) {
  if (bytes <= most_bytes) return;
  throw error("{} has more than {}", name, format_bytes(most_bytes))
      .cure("check that it is the right file, or use a part of it");
}

Descriptor Descriptor::open(const fs::path& path, int flags) {
  const int number = ::open(path.c_str(), flags | O_CLOEXEC, 0666);
  if (number < 0) {
    throw system_error("cannot open {}", path.string()).cure("check the path and its permissions");
  }
  return Descriptor(number);
}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

std::string Descriptor::read_all(std::string_view name, size_t most_bytes) const {
  std::string content;
  std::array<char, 1 << 16> buffer{};
  while (true) {
    check_interrupt();
    const ssize_t count = read(number_, buffer.data(), buffer.size());
    if (count == 0) return content;
    if (count > 0) {
      require_at_most(content.size() + static_cast<size_t>(count), most_bytes, name);
      content.append(buffer.data(), static_cast<size_t>(count));
    } else if (errno != EINTR) {
      throw system_error("cannot read {}", name);
    }
  }
}

void Descriptor::write_all(std::span<const std::byte> bytes, std::string_view name) const {
  while (!bytes.empty()) {
    const ssize_t count = write(number_, bytes.data(), bytes.size());
    if (count >= 0) {
      bytes = bytes.subspan(static_cast<size_t>(count));
    } else if (errno != EINTR) {
      throw system_error("cannot write {}", name).cure("check that its disk has room");
    }
  }
}

std::string read_file(const fs::path& path, size_t most_bytes) {
  return Descriptor::open(path, O_RDONLY).read_all(path.string(), most_bytes);
}

MappedFile::MappedFile(const fs::path& path)
    : path_(path), file_(Descriptor::open(path, O_RDONLY)) {
  struct stat status{};
  if (fstat(file_.get(), &status) != 0) throw system_error("cannot read {}", path.string());
  if (!S_ISREG(status.st_mode)) throw error("{} is not a regular file", path.string());
  size_ = static_cast<size_t>(status.st_size);
  modified_ = status.st_mtim;
  if (size_ == 0) return;
  void* address = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file_.get(), 0);
  if (address == MAP_FAILED) throw system_error("cannot map {}", path.string());
  data_ = static_cast<std::byte*>(address);
}

MappedFile::MappedFile(std::vector<std::byte> buffer)
    : buffer_(std::move(buffer)), data_(buffer_.data()), size_(buffer_.size()) {}

MappedFile::~MappedFile() {
  if (size_ > 0 && buffer_.empty()) munmap(data_, size_);
}

void MappedFile::populate(std::span<const std::byte> part) const {
  advise(part, MADV_POPULATE_READ, sysconf(_SC_PAGESIZE));
}

void MappedFile::release(std::span<const std::byte> part) const {
  // Reading one byte can map the whole huge page around it, including parts released earlier.
  advise(part, MADV_DONTNEED, Pages::kHugePage);
}

void MappedFile::copy(std::span<const std::byte> part, void* target) const {
  if (file_.get() < 0) return void(std::memcpy(target, part.data(), part.size()));
  if (pread(file_.get(), target, part.size(), part.data() - data_) == std::ssize(part)) return;
  require_unchanged();
  throw system_error("cannot read {}", path_.string()).cure("check that its disk is there");
}

void MappedFile::require_unchanged() const {
  struct stat status{};
  if (file_.get() < 0 ||
      (fstat(file_.get(), &status) == 0 && std::cmp_equal(status.st_size, size_) &&
       status.st_mtim.tv_sec == modified_.tv_sec && status.st_mtim.tv_nsec == modified_.tv_nsec)) {
    return;
  }
  throw error("a weight file was cut short or written to while in use: {}", path_.string())
      .cure("load the model again; to replace a file that is in use, rename the new one over it");
}

void MappedFile::advise(std::span<const std::byte> part, int advice, size_t unit) const {
  if (part.empty() || !buffer_.empty()) return;
  const auto offset = static_cast<size_t>(part.data() - data_);
  KBIT_CHECK(offset <= size_ && part.size() <= size_ - offset);
  const size_t begin = offset / unit * unit;
  const size_t end = std::min(size_, (offset + part.size() + unit - 1) / unit * unit);
  madvise(data_ + begin, end - begin, advice);
}

AtomicFile::AtomicFile(fs::path path) : path_(std::move(path)) {
  temporary_ = fmt::format("{}.{:08x}.tmp", path_.string(), std::random_device()());
  const int number = open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (number < 0) {
    throw system_error("cannot create {}", path_.string())
        .cure("check that its folder exists and is writable");
  }
  file_ = Descriptor(number);
}

AtomicFile::~AtomicFile() {
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void AtomicFile::write(std::span<const std::byte> bytes) {
  file_.write_all(bytes, path_.string());
}

void AtomicFile::commit() {
  if (fsync(file_.get()) != 0)
    throw system_error("cannot write {}", path_.string()).cure("check that its disk has room");
  if (rename(temporary_.c_str(), path_.c_str()) != 0)
    throw system_error("cannot write {}", path_.string());
  temporary_.clear();
}

void require_room(const fs::path& folder, std::uint64_t bytes) {
  std::error_code unknown;
  const fs::space_info space = fs::space(folder, unknown);
  // Some network file systems give no sizes.
  if (unknown || space.capacity == 0 || space.available >= bytes) return;
  throw error("the output takes {}, but the disk of {} has {} free", format_bytes(bytes),
              folder.string(), format_bytes(space.available))
      .cure("make room, or write to another disk");
}

void write_file(const fs::path& path, std::string_view content) {
  AtomicFile file(path);
  file.write(content);
  file.commit();
}

}  // namespace kbit
