#include "base/os/process.h"

#include <array>

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/files.h"
#include "kbit/error.h"
#include "kbit/runtime.h"
#include "support/support.h"

namespace kbit {
namespace {

TEST(Process, TakesAStreamThatHasAStandardNumber) {
  const Descriptor nothing = Descriptor::open("/dev/null", O_RDWR);
  const Descriptor output(memfd_create("output", MFD_CLOEXEC));
  const Descriptor own_input(dup(STDIN_FILENO));
  dup2(output.get(), STDIN_FILENO);
  const pid_t process =
      spawn({"/bin/sh", "-c", "echo hi; exit 3"}, {nothing.get(), STDIN_FILENO, nothing.get()}, "");
  dup2(own_input.get(), STDIN_FILENO);
  EXPECT_EQ(wait_for(process), 3);
  lseek(output.get(), 0, SEEK_SET);
  EXPECT_EQ(output.read_all("the output"), "hi\n");
}

TEST(Process, AnInterruptEndsItsChildrenToo) {
  const Descriptor nothing = Descriptor::open("/dev/null", O_RDWR);
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  const Descriptor output(ends[0]);
  const pid_t process = spawn({"/bin/sh", "-c", "sleep 30 & echo; wait"},
                              {nothing.get(), ends[1], nothing.get()}, "");
  close(ends[1]);
  char started = 0;
  ASSERT_EQ(read(output.get(), &started, 1), 1);
  const InterruptWatch watch([] { return true; });
  EXPECT_THROW(wait_for(process), Interrupted);
  pollfd hang_up{.fd = output.get(), .events = POLLIN};
  EXPECT_EQ(poll(&hang_up, 1, 10'000), 1);
}

}  // namespace
}  // namespace kbit
