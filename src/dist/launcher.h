// Where ranks come from: the user's launcher, or one that kbit starts.
#pragma once

#include <string>

#include <sys/types.h>

#include "base/files.h"
#include "dist/mpi/module.h"

namespace kbit {

/// Loads the module, or throws an Error that says how to get it.
Mpi& load_mpi();
/// The number of ranks that mpirun or srun started, of which this process is one. Otherwise 1.
int launched_ranks();
/// Whether it was started by an OwnLauncher.
bool has_own_launcher();

/// An mpirun on this host that starts copies of this program as the ranks from 1 on. This process
/// becomes rank 0, and so keeps its terminal, its signals and its exit status: in its place mpirun
/// starts a shell, which hands over its variables and ends the others if this process dies.
class OwnLauncher {
 public:
  /// Afterwards, starting MPI joins those ranks.
  OwnLauncher(const Mpi& mpi, int ranks);
  OwnLauncher(const OwnLauncher&) = delete;
  OwnLauncher& operator=(const OwnLauncher&) = delete;
  /// Kills the ranks, unless they were released, and waits until all is gone.
  ~OwnLauncher() { stop(); }

  /// Says that the ranks are ending by themselves.
  void release();
  /// What mpirun and the ranks have written to standard error.
  std::string error_output() const;

 private:
  void stop();

  pid_t process_ = 0;
  Descriptor input_;
  Descriptor output_;
  Descriptor errors_;
};

}  // namespace kbit
