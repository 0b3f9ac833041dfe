#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "cli/commands.h"
#include "cli/loading.h"
#include "cli/module_table.h"
#include "cli/output.h"
#include "kbit/checkpoint.h"
#include "kbit/runtime.h"

namespace kbit::cli {
namespace {

bool fits(const MemoryEstimate& memory) {
  return memory.fitting_context == memory.context;
}

/// Options under which a model that does not fit would. Empty if there are none.
std::string options_that_fit(const std::string& name, LoadOptions options,
                             const Inspection& inspection) {
  const MemoryEstimate& memory = inspection.memory;
  if (memory.fitting_context > 0) return fmt::format("--max-model-len {}", memory.fitting_context);
  if (inspection.model.quant != "none" && inspection.model.quant != "int8") return "";

  options.quant = "nf4";
  options.int8_threshold.reset();
  options.quantization_config.clear();
  // The first inspection has given every warning that concerns the user's own options.
  set_log_level(LogLevel::error);
  const MemoryEstimate smaller = inspect(name, options).memory;
  if (smaller.fitting_context == 0) return "";
  return fits(smaller) ? "--quant nf4"
                       : fmt::format("--quant nf4 --max-model-len {}", smaller.fitting_context);
}

Json inspection_as_json(const Inspection& inspection, const std::string& would_fit) {
  Json modules = Json::array();
  for (const ModuleInfo& module : inspection.modules) {
    modules.push_back({{"name", module.name},
                       {"shape", module.shape},
                       {"storage", module.storage},
                       {"reason", module.reason},
                       {"bytes", module.bytes}});
  }
  const MemoryEstimate& memory = inspection.memory;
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
        {"total", memory.total},
        {"context", memory.context},
        {"budget", memory.budget.value},
        {"budget_reason", memory.budget.reason},
        {"fits", fits(memory)},
        {"fitting_context", memory.fitting_context},
        {"would_fit", would_fit.empty() ? Json() : Json(would_fit)}}},
      {"model", describe_as_json(inspection.model)},
      {"modules", modules},
  };
}

std::string inspection_summary(const Inspection& inspection, const std::string& would_fit) {
  std::string lines;
  const auto add = [&](std::string_view label, const std::string& value) {
    lines += fmt::format("{:13}{}\n", label, printable(value));
  };
  add("model", describe_briefly(inspection.model));
  add("size", fmt::format("{}, {:.2f} bits per weight", format_bytes(inspection.bytes),
                          inspection.bits_per_weight));
  if (inspection.bits_per_quantized_weight > 0) {
    add("quantized", fmt::format("{}, {:.2f} bits per weight{}",
                                 format_bytes(inspection.bytes - inspection.unquantized_bytes),
                                 inspection.bits_per_quantized_weight,
                                 inspection.model.double_quant ? ", with nested scales" : ""));
    add("unquantized", format_bytes(inspection.unquantized_bytes));
  }

  const MemoryEstimate& memory = inspection.memory;
  add("memory", fmt::format("{} with a context of {} (weights {}, cache {}); {} to load",
                            format_bytes(memory.total), counted(memory.context, "token"),
                            format_bytes(memory.weights), format_bytes(memory.cache),
                            format_bytes(memory.loading)));
  const std::string budget =
      fmt::format("{} ({})", format_bytes(memory.budget.value), memory.budget.reason);
  if (fits(memory)) {
    add("fits", "yes, in " + budget);
  } else if (would_fit.empty()) {
    add("fits", fmt::format("no, not in {} at any context; it needs more memory", budget));
  } else {
    add("fits", fmt::format("no, not in {}; it would with {}", budget, would_fit));
  }
  return lines;
}

}  // namespace

void inspect_command(Parser& parser) {
  bool all = false;
  parser.section("Table", {{"all", toggle(all), "One row for each module, even of equal layers"}});
  Loading loading(parser, Loading::Scope::plan);
  parser.example("HuggingFaceTB/SmolLM2-1.7B-Instruct");
  parser.example("./my-model --quant int8 --skip-modules down_proj --context 4096");
  if (!parser.parse()) return;

  const LoadOptions options = loading.options();
  const Inspection inspection = inspect(loading.name(), options);
  const std::string would_fit =
      fits(inspection.memory) ? "" : options_that_fit(loading.name(), options, inspection);

  if (parser.json()) return print_json(inspection_as_json(inspection, would_fit));
  print(module_table(inspection.modules, !all) + "\n" + inspection_summary(inspection, would_fit));
}

}  // namespace kbit::cli
