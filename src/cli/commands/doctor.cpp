#include "kbit/doctor.h"

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "cli/commands/commands.h"
#include "cli/output.h"

namespace kbit::cli {
namespace {

Json diagnosis_as_json(const Diagnosis& diagnosis) {
  Json checks = Json::array();
  for (const auto& [isa, kernel, ok, difference, limit] : diagnosis.checks) {
    checks.push_back(
        {{"isa", isa}, {"kernel", kernel}, {"ok", ok}, {"error", difference}, {"limit", limit}});
  }
  Json report{{"ok", diagnosis.ok}, {"cpu", diagnosis.cpu}, {"isas", diagnosis.isas}};
  Json reasons;
  const auto add = [&](const char* key, const auto& choice) {
    report[key] = choice.value;
    reasons[key] = choice.reason;
  };
  add("device", diagnosis.device);
  add("isa", diagnosis.isa);
  add("threads", diagnosis.threads);
  add("memory_bytes", diagnosis.memory_bytes);
  add("cache", diagnosis.cache);
  add("mpi", diagnosis.mpi);
  report["reasons"] = reasons;
  report["checks"] = checks;
  return report;
}

std::string diagnosis_as_text(const Diagnosis& diagnosis) {
  std::vector<std::string> isas = diagnosis.isas;
  std::erase_if(isas, [&](const std::string& isa) {
    return isa.ends_with("-twin") && isa != diagnosis.isa.value;
  });
  std::string lines =
      fmt::format("cpu      {}; can run {}\n", diagnosis.cpu, fmt::join(isas, ", "));
  const auto add = [&](std::string_view label, const auto& value, const std::string& reason) {
    lines += fmt::format("{:9}{} ({})\n", label, value, reason);
  };
  add("device", diagnosis.device.value, diagnosis.device.reason);
  add("isa", diagnosis.isa.value, diagnosis.isa.reason);
  add("threads", diagnosis.threads.value, diagnosis.threads.reason);
  add("memory", format_bytes(diagnosis.memory_bytes.value), diagnosis.memory_bytes.reason);
  add("cache", diagnosis.cache.value, diagnosis.cache.reason);
  add("mpi", diagnosis.mpi.value, diagnosis.mpi.reason);
  lines += fmt::format("kernels  {} of {} checks agree with the reference\n",
                       std::ranges::count_if(diagnosis.checks, &KernelCheck::ok),
                       diagnosis.checks.size());
  for (const KernelCheck& check : diagnosis.checks) {
    if (check.ok) continue;
    lines += fmt::format("  {} on {} is off by {:.3g}, and the limit is {:.3g}\n", check.kernel,
                         check.isa, check.error, check.limit);
  }
  return lines;
}

void check_machine(options::Arguments& arguments, const Parser& /*parser*/) {
  const Diagnosis diagnosis = diagnose();
  arguments.json ? print_json(diagnosis_as_json(diagnosis)) : print(diagnosis_as_text(diagnosis));
  if (diagnosis.ok) return;
  // If a GPU's check ended early, no kernel failed, and the device's reason is the cause.
  const bool kernels_agree = std::ranges::all_of(diagnosis.checks, &KernelCheck::ok);
  throw Error(kernels_agree ? diagnosis.device.reason : "some kernels disagree with the reference",
              "choose a --device or a KBIT_ISA that passes, and please report this");
}

}  // namespace

Command doctor_command() {
  return make_command("doctor", "Show what kbit would use on this machine, and check it",
                      check_machine);
}

}  // namespace kbit::cli
