#include "base/os/process.h"

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstring>
#include <thread>

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/error.h"
#include "base/files.h"
#include "base/interrupt.h"

namespace kbit {

pid_t spawn(std::vector<std::string> words, const std::array<int, 3>& streams,
            std::string_view cure, std::vector<std::string> variables) {
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  std::vector<char*> childs_environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const auto replaces_entry = [&](std::string_view variable) {
      return std::string_view(*entry).starts_with(variable.substr(0, variable.find('=') + 1));
    };
    if (std::ranges::none_of(variables, replaces_entry)) childs_environment.push_back(*entry);
  }
  for (std::string& variable : variables) childs_environment.push_back(variable.data());
  childs_environment.push_back(nullptr);
  // If kbit started without a standard stream, one of `streams` may have that number, and would be
  // overwritten before its turn.
  std::vector<Descriptor> copies;
  copies.reserve(streams.size());
  for (const int stream : streams) {
    copies.emplace_back(fcntl(stream, F_DUPFD_CLOEXEC, 3));
    if (copies.back().get() < 0) throw system_error("cannot run {}", words[0]);
  }
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  for (int i = 0; i < 3; ++i) posix_spawn_file_actions_adddup2(&files, copies[i].get(), i);
  posix_spawn_file_actions_addclosefrom_np(&files, 3);
  posix_spawnattr_t settings;
  posix_spawnattr_init(&settings);
  posix_spawnattr_setflags(&settings, POSIX_SPAWN_SETPGROUP);
  pid_t process = 0;
  const int status = posix_spawn(&process, arguments[0], &files, &settings, arguments.data(),
                                 childs_environment.data());
  posix_spawnattr_destroy(&settings);
  posix_spawn_file_actions_destroy(&files);
  if (status == 0) return process;
  throw error("cannot run {}: {}", words[0], std::strerror(status)).cure("{}", cure);
}

int wait_for(pid_t process) {
  int status = 0;
  for (pid_t ended = 0; ended != process;) {
    if (interrupt_requested()) {
      kill(-process, SIGKILL);
      waitpid(process, nullptr, 0);
      throw Interrupted();
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    ended = waitpid(process, &status, WNOHANG);
    if (ended < 0) throw system_error("cannot wait for process {}", process);
  }
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

}  // namespace kbit
