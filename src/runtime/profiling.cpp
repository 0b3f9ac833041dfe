#include "runtime/profiling.h"

#include <algorithm>
#include <functional>

namespace kbit {

std::vector<OperationShare> ScopedProfile::breakdown() {
  backend_.wait();
  std::vector<OperationShare> operations;
  double total = 0;
  for (const auto& [name, seconds] : profile_.seconds()) {
    operations.push_back({std::string(name), seconds});
    total += seconds;
  }
  for (OperationShare& operation : operations) operation.share /= total;
  std::ranges::sort(operations, std::greater(), &OperationShare::share);
  return operations;
}

}  // namespace kbit
