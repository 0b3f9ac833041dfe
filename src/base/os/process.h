#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include <sys/types.h>

namespace kbit {

/// Starts the program `words[0]` with `streams` as its stdin, stdout and stderr, and no other open
/// files. It gets its own process group, so Ctrl-C does not reach it. `cure` goes into the Error if
/// it cannot start. `variables`, each NAME=VALUE, are set in its environment.
pid_t spawn(std::vector<std::string> words, const std::array<int, 3>& streams,
            std::string_view cure, std::vector<std::string> variables = {});

/// Waits for `process`, and returns its exit status, or 128 plus the signal that ended it. An
/// interrupt kills its whole process group.
int wait_for(pid_t process);

}  // namespace kbit
