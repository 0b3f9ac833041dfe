// Chooses a GPU for each rank. A launcher may show every rank all GPUs of its host, or only its own
// as number 0, as Slurm's --gpus-per-task does, so GPUs are told apart by identity, not by number.
#pragma once

#include <vector>

#include "dist/transport.h"

namespace kbit::ranks {

/// Runs on the driver, and returns for each rank the index of the first GPU that it sees and that
/// no earlier rank has taken. If there is none, the index is one past the rank's last GPU.
std::vector<int> assign_gpus(Transport& ranks);

/// A worker's answer to Command::list_gpus.
void handle_list_gpus(Transport& ranks);

}  // namespace kbit::ranks
