#pragma once

namespace kbit {

/// The number of ranks that mpirun or srun started, of which this process is one. Otherwise 1.
///
/// Slurm's variables reach everything that a task starts, so they do not prove that this process is
/// a rank. It is not one if it was typed into a task's interactive shell, or if a task's script
/// started it and the number of tasks is not the `wanted` number of ranks.
int launched_ranks(int wanted);

}  // namespace kbit
