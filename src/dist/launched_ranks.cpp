#include "dist/launched_ranks.h"

#include <algorithm>
#include <optional>

#include <fcntl.h>
#include <unistd.h>

#include "base/files.h"
#include "base/os/machine.h"
#include "base/strings.h"

namespace kbit {
namespace {

struct Launch {
  int ranks = 1;
  /// Whether Slurm started an ancestor of this process, and not the process itself.
  bool is_inherited = false;
};

std::optional<int> number_in(const char* variable) {
  const auto value = environment(variable);
  if (!value) return std::nullopt;
  return std::max(1, to_number<int>(*value).value_or(1));
}

/// Only `srun --pty` gives a task a terminal, and an interactive shell gives each command a process
/// group of its own. The commands of a script stay in the task's group.
bool is_job_of_shell(pid_t task) {
  return getpgrp() != task && Descriptor(open("/dev/tty", O_RDONLY | O_CLOEXEC)).get() >= 0;
}

Launch read_launch() {
  if (const auto ranks = number_in("OMPI_COMM_WORLD_SIZE")) return {*ranks};
  const std::optional<int> tasks = number_in("SLURM_STEP_NUM_TASKS");
  // Both MPICH's mpiexec and `srun --mpi=pmi2` set PMI_SIZE. Only mpiexec sets MPI_LOCALNRANKS.
  if (const auto ranks = number_in("PMI_SIZE"); ranks && (!tasks || environment("MPI_LOCALNRANKS")))
    return {*ranks};
  const std::optional<int> task = number_in("SLURM_TASK_PID");
  if (!tasks || (task && is_job_of_shell(*task))) return {};
  return {*tasks, task != getpid()};
}

}  // namespace

int launched_ranks(int wanted) {
  // The variables are read once, since an OwnLauncher later sets some of them.
  static const Launch kLaunch = read_launch();
  return kLaunch.is_inherited && wanted > 1 && wanted != kLaunch.ranks ? 1 : kLaunch.ranks;
}

}  // namespace kbit
