#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "cli/commands/commands.h"
#include "cli/commands/module_table.h"
#include "cli/output.h"
#include "kbit/checkpoint.h"

namespace kbit::cli {
namespace {

Json inspection_as_json(const Inspection& inspection) {
  Json modules = Json::array();
  for (const ModuleInfo& module : inspection.modules) {
    modules.push_back({{"name", module.name},
                       {"shape", module.shape},
                       {"storage", module.storage},
                       {"reason", module.reason},
                       {"bytes", module.bytes},
                       {"device", module.device}});
  }
  const MemoryEstimate& memory = inspection.memory;
  const std::optional<Remedy>& remedy = inspection.remedy;
  return {
      {"family", inspection.model.family},
      {"parameters", inspection.model.parameters},
      {"bytes", inspection.bytes},
      {"unquantized_bytes", inspection.unquantized_bytes},
      {"bits_per_weight", inspection.bits_per_weight},
      {"bits_per_quantized_weight", inspection.bits_per_quantized_weight},
      {"memory",
       {{"weights", memory.weights},
        {"loading", memory.loading},
        {"cache", memory.cache},
        {"states", memory.states},
        {"state_slots", memory.state_slots},
        {"total", memory.total},
        {"context", memory.context},
        {"budget", memory.budget.value},
        {"budget_reason", memory.budget.reason},
        {"fits", memory.fits()},
        {"fitting_context", memory.fitting_context},
        {"host", describe_as_json(memory.host)},
        {"would_fit", remedy ? Json(remedy->with) : Json()},
        {"would_fit_without", remedy ? Json(remedy->without) : Json()}}},
      {"model", describe_as_json(inspection.model)},
      {"modules", modules},
  };
}

std::string inspection_summary(const Inspection& inspection) {
  std::string lines;
  const auto add = [&](std::string_view label, const std::string& value) {
    lines += fmt::format("{:13}{}\n", label, printable(value));
  };
  add("model", describe_briefly(inspection.model));
  add("size", fmt::format("{}, {:.2f} bits per weight", format_bytes(inspection.bytes),
                          inspection.bits_per_weight));
  if (inspection.bits_per_quantized_weight > 0) {
    add("quantized",
        fmt::format("{}, {:.2f} bits per weight{}",
                    format_bytes(inspection.bytes - inspection.unquantized_bytes),
                    inspection.bits_per_quantized_weight,
                    inspection.model.double_quant ? ", with double quantization" : ""));
    add("unquantized", format_bytes(inspection.unquantized_bytes));
  }

  if (!inspection.model.adapter.empty())
    add("adapter", counted(inspection.model.adapter_parameters, "parameter"));

  if (const int ranks = inspection.model.tensor_parallel_size; ranks > 1)
    add("ranks", fmt::format("{}; the memory is per rank", ranks));
  const MemoryEstimate& memory = inspection.memory;
  const std::string states =
      memory.state_slots == 0
          ? ""
          : fmt::format(", recurrent states {} in {}", format_bytes(memory.states),
                        counted(memory.state_slots, "slot"));
  add("memory", fmt::format("{} with a context of {} (weights {}, KV cache {}{}); {} to load",
                            format_bytes(memory.total), counted(memory.context, "token"),
                            format_bytes(memory.weights), format_bytes(memory.cache), states,
                            format_bytes(memory.loading)));
  if (memory.host.total != 0) add("host", describe_briefly(memory.host));
  if (const ModelInfo& model = inspection.model; model.offloaded_bytes != 0) {
    add("placement",
        fmt::format("--gpu-layers {}{}", model.gpu_layers,
                    model.n_cpu_moe != 0 ? fmt::format(" --n-cpu-moe {}", model.n_cpu_moe) : ""));
  }
  const std::string budget =
      fmt::format("{} ({})", format_bytes(memory.budget.value), memory.budget.reason);
  if (memory.fits()) {
    add("fits", "yes, in " + budget);
  } else if (!inspection.remedy) {
    add("fits", fmt::format("no, not in {} under any options; it needs more memory", budget));
  } else {
    add("fits", fmt::format("no, not in {}; it would {}", budget, inspection.remedy->describe()));
  }
  return lines;
}

void inspect_model(options::InspectArguments& arguments, const Parser& parser) {
  parser.note_unused(options::chat_template_group(arguments.load), "here");
  const Inspection inspection = inspect(arguments.model, arguments.load);
  if (arguments.json) return print_json(inspection_as_json(inspection));
  print(module_table(inspection.modules, !arguments.all) + "\n" + inspection_summary(inspection));
}

}  // namespace

Command inspect_command() {
  return make_command("inspect", "Show how a model would be stored, and whether it fits in memory",
                      inspect_model,
                      {"HuggingFaceTB/SmolLM2-1.7B-Instruct",
                       "./my-model --quant int8 --skip-modules down_proj --context 4096"});
}

}  // namespace kbit::cli
