// Preloaded into the program. KILL_AT_RENAME=N kills it just before its Nth rename. NO_EXCHANGE
// makes its file system one that cannot exchange names, as NFS is. With NO_LINKS it has no hard
// links, and no room to copy a file.
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's are reserved names.
extern "C" int renameat2(int from_folder, const char* from, int to_folder, const char* to,
                         unsigned flags) {
  static std::atomic<long> renames;
  const char* fatal = std::getenv("KILL_AT_RENAME");
  if (fatal != nullptr && ++renames == std::strtol(fatal, nullptr, 10)) std::raise(SIGKILL);
  if (flags != 0 && std::getenv("NO_EXCHANGE") != nullptr) {
    errno = EINVAL;
    return -1;
  }
  return static_cast<int>(syscall(SYS_renameat2, from_folder, from, to_folder, to, flags));
}

extern "C" int rename(const char* from, const char* to) {
  return renameat2(AT_FDCWD, from, AT_FDCWD, to, 0);
}

extern "C" int linkat(int from_folder, const char* from, int to_folder, const char* to, int flags) {
  if (std::getenv("NO_LINKS") != nullptr) {
    errno = EPERM;
    return -1;
  }
  return static_cast<int>(syscall(SYS_linkat, from_folder, from, to_folder, to, flags));
}

extern "C" int link(const char* from, const char* to) {
  return linkat(AT_FDCWD, from, AT_FDCWD, to, 0);
}

extern "C" ssize_t sendfile(int to, int from, off_t* offset, size_t count) {
  if (std::getenv("NO_LINKS") != nullptr) {
    errno = ENOSPC;
    return -1;
  }
  return syscall(SYS_sendfile, to, from, offset, count);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
