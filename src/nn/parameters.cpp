#include "nn/parameters.h"

#include "nn/shard.h"

namespace kbit {

Group* Parameters::row_parallel_ranks(ModuleId module) const {
  return ranks != nullptr && ranks->size() > 1 && split_of(module.role) == Split::inputs ? ranks
                                                                                         : nullptr;
}

}  // namespace kbit
