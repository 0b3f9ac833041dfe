// Ranks are processes that run one model together. docs/scaling.md describes them.
#pragma once

#include "kbit/error.h"
#include "kbit/model.h"

namespace kbit {

/// A rank has died, failed or gone silent. No model of several ranks works in this process again.
class RankLost : public Error {
 public:
  using Error::Error;
};

/// Under `mpirun` or `srun`, joins the `tensor_parallel_size` × `data_parallel_size` ranks that it
/// started. Only the first returns: the others become its workers, and exit when it does. Without a
/// launcher, or for one rank, it does nothing, and loading a model starts the ranks.
///
/// Workers that kbit starts run the installed `kbit` with the arguments `--follow N`. A program
/// that links kbit statically is started again in its place, and so must call this before it does
/// anything else.
void join_ranks(const LoadOptions& options, int data_parallel_size = 1);

}  // namespace kbit
