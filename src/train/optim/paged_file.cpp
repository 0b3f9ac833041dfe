#include "train/optim/paged_file.h"

#include <cstdlib>

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "base/error.h"
#include "base/os/machine.h"
#include "base/strings.h"

namespace kbit::train {
namespace {

bool is_on_disk(const fs::path& folder) {
  struct statfs status{};
  return statfs(folder.c_str(), &status) == 0 && status.f_type != TMPFS_MAGIC &&
         status.f_type != RAMFS_MAGIC && access(folder.c_str(), W_OK) == 0;
}

fs::path paging_folder(const fs::path& preferred) {
  for (const fs::path& folder :
       {preferred, fs::path(environment("TMPDIR").value_or("")), fs::path("/var/tmp")}) {
    if (is_on_disk(folder)) return folder;
  }
  throw error(
      "a paged optimizer needs a disk, and the output folder, $TMPDIR and /var/tmp are in "
      "memory or read-only")
      .cure("set TMPDIR to a folder on a disk, or choose an optimizer that is not paged");
}

}  // namespace

PagedFile::PagedFile(const fs::path& folder, size_t bytes) : size_(bytes) {
  const fs::path place = paging_folder(folder);
  std::string name = (place / "kbit-optimizer-XXXXXX").string();
  const Descriptor file(mkostemp(name.data(), O_CLOEXEC));
  if (file.get() < 0) throw system_error("cannot create a file in {}", place.string());
  unlink(name.c_str());
  // Preallocating makes a full disk an error now, rather than a SIGBUS later.
  errno = posix_fallocate(file.get(), 0, static_cast<off_t>(bytes));
  if (errno != 0) {
    throw system_error("cannot page {} of optimizer state to {}", format_bytes(bytes),
                       place.string())
        .cure("check that its disk has room");
  }
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (address == MAP_FAILED) throw system_error("cannot map a file in {}", place.string());
  data_ = static_cast<std::byte*>(address);
}

PagedFile::~PagedFile() {
  munmap(data_, size_);
}

void PagedFile::release() const {
  madvise(data_, size_, MADV_DONTNEED);
}

}  // namespace kbit::train
