#include "formats/hub/file_lock.h"

#include <cerrno>
#include <chrono>
#include <thread>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "base/interrupt.h"
#include "base/log.h"

namespace kbit::hub {
namespace {

bool is_still_at(const Descriptor& file, const fs::path& path) {
  struct stat opened{};
  struct stat named{};
  return fstat(file.get(), &opened) == 0 && stat(path.c_str(), &named) == 0 &&
         opened.st_ino == named.st_ino;
}

}  // namespace

FileLock::FileLock(const fs::path& path, std::string_view activity) {
  const Stopwatch clock;
  bool announced = false;
  while (true) {
    file_ = Descriptor::open(path, O_RDWR | O_CREAT);
    if (flock(file_.get(), LOCK_EX | LOCK_NB) == 0) {
      // Some holders delete the file as they leave, and a lock on a deleted file excludes nobody.
      if (is_still_at(file_, path)) return;
    } else if (errno != EWOULDBLOCK && errno != EINTR) {
      return;
    }
    if (!announced && clock.seconds() > 1) {
      log::info("Waiting for another process that is {}", activity);
      announced = true;
    }
    check_interrupt();
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

}  // namespace kbit::hub
