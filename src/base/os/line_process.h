#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <sys/types.h>

#include "base/files.h"

namespace kbit {

/// A child process that reads lines on its standard input and writes lines to its standard output.
/// It shares this process's standard error. Sending never blocks, and waiting for a line also
/// writes what is queued, so full pipes cannot deadlock the two.
class LineProcess {
 public:
  /// The arguments are as for `spawn`.
  LineProcess(std::vector<std::string> words, std::string_view cure,
              std::vector<std::string> variables = {});
  LineProcess(const LineProcess&) = delete;
  LineProcess& operator=(const LineProcess&) = delete;
  /// Closes the child's input, gives it a moment to exit, and kills its process group.
  ~LineProcess();

  /// Queues `line`, which must hold no line break.
  void send(std::string_view line);
  /// Returns the next line without its line break. Returns nothing if none comes within `seconds`,
  /// which may be 0 or infinite, or if the child has exited. Throws Interrupted on an interrupt.
  std::optional<std::string> receive(double seconds);
  /// Closes the child's input, and drops whatever is still queued.
  void close_input();
  /// Returns the exit status, or 128 plus the signal, once the child has ended.
  std::optional<int> exit_status() const;

 private:
  std::optional<std::string> take_line();
  /// Waits for either pipe, moves what it can, and returns whether anything was read.
  bool transfer(double seconds);

  Descriptor input_;
  /// While this process holds the reading end too, a write cannot raise SIGPIPE.
  Descriptor childs_input_;
  Descriptor output_;
  pid_t process_ = 0;
  std::string queued_;
  size_t sent_ = 0;
  std::string received_;
};

}  // namespace kbit
