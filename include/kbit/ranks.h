// Several processes that hold one model between them. docs/scaling.md has the whole picture.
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
/// started. Only the first returns: the others do as it says, and then exit. Without a launcher, or
/// for one rank, it does nothing, and loading a model starts the ranks.
///
/// Those run the installed `kbit` with the arguments `--follow N`. A program that links kbit
/// statically is started again in its place, and so must call this before it does anything else.
void join_ranks(const LoadOptions& options, int data_parallel_size = 1);

}  // namespace kbit
