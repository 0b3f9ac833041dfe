// How the ranks of one host share its processors.
#pragma once

#include <span>
#include <vector>

namespace kbit {

struct Core {
  int numa_node = 0;
  /// Its hardware threads, as the kernel numbers them.
  std::vector<int> cpus;
};

/// Those that this thread may run on, by NUMA node.
std::vector<Core> allowed_cores();
/// The share of rank `index` of `count`. No share spans NUMA nodes if the nodes divide `count`, and
/// none splits a node if `count` divides the nodes. With too few cores, ranks have one in common.
std::span<const Core> cores_for_rank(std::span<const Core> cores, int index, int count);
/// Keeps this thread, and those that it starts, on `cores`.
void set_affinity(std::span<const Core> cores);

}  // namespace kbit
