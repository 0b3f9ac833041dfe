#include "nn/parameters.h"

namespace kbit {

Group* Parameters::row_parallel_ranks(ModuleId module) const {
  return ranks != nullptr && ranks->size() > 1 && row_parallel.contains(module) ? ranks : nullptr;
}

}  // namespace kbit
