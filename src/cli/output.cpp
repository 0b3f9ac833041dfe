#include "cli/output.h"

#include <cerrno>

#include <nlohmann/json.hpp>
#include <unistd.h>

#include "base/error.h"
#include "base/interrupt.h"

namespace kbit::cli {

void print(std::string_view text) {
  while (!text.empty()) {
    const ssize_t count = write(STDOUT_FILENO, text.data(), text.size());
    if (count >= 0) {
      text.remove_prefix(static_cast<size_t>(count));
    } else if (errno == EPIPE) {
      throw OutputClosed();
    } else if (errno != EINTR) {
      throw system_error("cannot write to standard output");
    }
    if (!text.empty()) check_interrupt();
  }
}

void print_json(const Json& result) {
  print(result.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n");
}

std::string counted(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

Json describe_as_json(const ModelInfo& info) {
  return {
      {"family", info.family},
      {"parameters", info.parameters},
      {"quant", info.quant},
      {"double_quant", info.double_quant},
      {"dtype", info.dtype},
      {"compute_dtype", info.compute_dtype},
      {"memory_bytes", info.memory_bytes},
      {"context", info.context},
      {"device", info.device},
      {"isa", info.isa},
      {"threads", info.threads},
  };
}

}  // namespace kbit::cli
