#include "cli/commands/loading.h"

#include <optional>
#include <utility>

#include "base/log.h"
#include "base/os/machine.h"
#include "base/strings.h"
#include "cli/output.h"
#include "options/groups.h"
#include "options/values.h"

namespace kbit::cli {

Model load_model(const std::string& name, const LoadOptions& load) {
  Model model = Model::load(name, load);
  log_loaded(model.info());
  return model;
}

void log_loaded(const ModelInfo& info) {
  const std::string ranks = info.tensor_parallel_size > 1
                                ? fmt::format(" on each of {} ranks", info.tensor_parallel_size)
                                : "";
  const bool is_gpu = info.device.starts_with("cuda");
  const std::string where = is_gpu ? fmt::format("{} ({})", info.device, info.isa) : info.isa;
  log::info("{}, {}; {}, {}{}; loaded in {:.2f} s", describe_briefly(info),
            format_bytes(info.memory_bytes), where.empty() ? info.device : where,
            counted(info.threads, "thread"), ranks, info.load_seconds);
}

bool leaves_work_to_first_rank(const Parser& parser) {
  const options::Given* given = parser.given("tensor-parallel-size");
  const int ranks = given != nullptr ? options::read_int(*given, 1) : 1;
  for (const auto& [size_name, name] : {std::pair{"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"},
                                        {"PMI_SIZE", "PMI_RANK"},
                                        {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID"}}) {
    const std::optional<std::string> size = environment(size_name);
    if (!size) continue;
    const int rank = to_number<int>(environment(name).value_or("")).value_or(0);
    if (rank == 0 || to_number<int>(*size) != ranks) return false;
    log::warning("{} is {}, so this process writes nothing; rank 0 does all the work", name, rank);
    return true;
  }
  return false;
}

void ignore_speculation(const Parser& parser, LoadOptions& load, const char* when) {
  parser.note_unused(options::speculation_group(load), when);
  load.draft_model.clear();
}

void note_uncalibrated(const Parser& parser) {
  parser.note_unused("allow-special-tokens", "here");
  parser.note_unused("max-memory", "without --calibration-data");
}

}  // namespace kbit::cli
