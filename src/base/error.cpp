#include "base/error.h"

#include <filesystem>
#include <stdexcept>

namespace kbit {

void fail_check(const char* condition, const char* file, int line) {
  throw std::logic_error(fmt::format("a bug in kbit: {} does not hold ({}:{})", condition,
                                     std::filesystem::path(file).filename().string(), line));
}

}  // namespace kbit
