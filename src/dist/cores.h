// CPU affinity: how the ranks of one host divide its cores.
#pragma once

#include <span>
#include <vector>

namespace kbit {

struct Core {
  int numa_node = 0;
  /// The core's hardware threads, as Linux numbers them.
  std::vector<int> cpus;
};

/// The cores that this thread may run on, sorted by NUMA node.
std::vector<Core> allowed_cores();
/// The cores of rank `index` of `count`. No rank spans NUMA nodes if the number of nodes divides
/// `count`, and no node is split if `count` divides it. With too few cores, ranks share one.
std::span<const Core> cores_for_rank(std::span<const Core> cores, int index, int count);
/// Pins this thread, and the threads that it starts, to `cores`.
void set_affinity(std::span<const Core> cores);

}  // namespace kbit
