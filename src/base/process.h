#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include <sys/types.h>

namespace kbit {

/// Starts the program `words[0]` with those three standard streams and no other files, in a process
/// group of its own, which Ctrl-C does not reach. `cure` is for the Error if it cannot.
pid_t spawn(std::vector<std::string> words, const std::array<int, 3>& streams,
            std::string_view cure);

/// Its exit status, or 128 plus the signal that ended it. An interrupt kills its whole group.
int wait_for(pid_t process);

}  // namespace kbit
