// The options that divide a model between a GPU and the host. Their names are llama.cpp's.
#include "options/groups.h"
#include "options/values.h"

namespace kbit::options {

Group placement_group(PlacementOptions& o) {
  Group group{"Models larger than the GPU"};
  group.add("gpu-layers", integer(o.gpu_layers, -1),
            "Keep the matrices of the first N layers on the GPU, and the others in host memory",
            {.aliases = {"n-gpu-layers", "-ngl"}, .default_text = "-1, as many as fit"});
  group.add("cpu-moe", flag(o.cpu_moe), "Keep all routed experts in host memory",
            {.aliases = {"-cmoe"}});
  group.add("n-cpu-moe", integer(o.n_cpu_moe, 0),
            "Keep the routed experts of the first N layers in host memory",
            {.aliases = {"-ncmoe"}, .default_text = "as few as needed"});
  group.add("max-host-memory", byte_size(o.max_host_memory),
            "The host's memory budget beside a GPU, whose own is --max-memory",
            {.default_text = "all available memory"});
  group.add("assume-gpu-memory", byte_size(o.assume_gpu_memory),
            "For inspect and --dry-run: plan for a GPU of this size, which need not be present",
            {.default_text = "the real device"});
  return group;
}

}  // namespace kbit::options
