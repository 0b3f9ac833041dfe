// Loads MPI, and starts ranks where the user's launcher has not.
#pragma once

#include <string>

#include <sys/types.h>

#include "base/files.h"
#include "dist/mpi/module.h"

namespace kbit {

/// Loads the MPI module, or throws an Error that says how to get it.
Mpi& load_mpi();
/// Whether an OwnLauncher started this process.
bool has_own_launcher();

/// An mpirun on this host that starts copies of this program as ranks 1 and up. This process
/// becomes rank 0, and so keeps its terminal, its signals and its exit status. As a placeholder for
/// it, mpirun starts a shell, which passes on its MPI environment and ends the run if rank 0 dies.
class OwnLauncher {
 public:
  /// Starts the ranks. A later `Mpi::start` joins them.
  OwnLauncher(const Mpi& mpi, int ranks);
  OwnLauncher(const OwnLauncher&) = delete;
  OwnLauncher& operator=(const OwnLauncher&) = delete;
  /// Kills the ranks, unless they were released, and waits until all is gone.
  ~OwnLauncher() { stop(); }

  /// Tells the placeholder shell that the ranks are exiting normally.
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
