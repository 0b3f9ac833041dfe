#include "runtime/gpu_check.h"

#include <algorithm>
#include <cmath>
#include <csignal>
#include <cstring>
#include <optional>

#include <fcntl.h>
#include <nlohmann/json.hpp>
#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"
#include "base/files.h"
#include "base/json.h"
#include "base/log.h"
#include "base/os/installation.h"
#include "base/os/machine.h"
#include "base/os/modules.h"
#include "base/os/process.h"
#include "base/strings.h"

namespace kbit {
namespace {

// Prefixes of a cached verdict. "undecided" is for errors that may pass, such as a full GPU.
constexpr std::string_view kGpuPassed = "passed\n";
constexpr std::string_view kGpuFailed = "failed: ";
constexpr std::string_view kGpuUndecided = "undecided: ";

fs::path checking_program() {
  return installation_folder() / "bin" / "kbit";
}

std::optional<fs::path> verdict_path(const cuda::GpuId& gpu) {
  std::optional<fs::path> cache = environment("XDG_CACHE_HOME");
  if (const auto home = environment("HOME"); home && !cache) cache = fs::path(*home) / ".cache";
  if (!cache) return std::nullopt;
  std::string identity = fmt::format("{} {}", gpu.identity, version());
  for (const fs::path& file : {module_path("cuda"), checking_program()}) {
    std::error_code absent;
    identity += fmt::format(" {} {}", fs::file_size(file, absent),
                            fs::last_write_time(file, absent).time_since_epoch().count());
  }
  return *cache / "kbit" / fmt::format("gpu-check-{:016x}", std::hash<std::string>()(identity));
}

void store_verdict(const cuda::GpuId& gpu, std::string_view verdict) {
  const std::optional<fs::path> path = verdict_path(gpu);
  if (!path) return;
  try {
    fs::create_directories(path->parent_path());
    write_file(*path, verdict);
  } catch (const std::runtime_error& failure) {
    log::info("note: the GPU will be checked again next time ({})", failure.what());
  }
}

/// Only the last line is the child's own: NVIDIA's libraries may have logged others before it.
std::string last_line_in(const Descriptor& file) {
  lseek(file.get(), 0, SEEK_SET);
  const std::string text(trim(file.read_all("the output of the GPU's check")));
  return text.substr(text.rfind('\n') + 1);
}

std::vector<KernelCheck> parse_gpu_checks(const std::string& line) {
  std::vector<KernelCheck> checks;
  for (const Json& check : parse_json(line, "the output of the GPU's check")) {
    // JSON has no infinity.
    checks.push_back({check.at("isa"), check.at("kernel"), check.at("ok"),
                      check.at("error").is_null() ? HUGE_VAL : check.at("error").get<double>(),
                      check.at("limit")});
  }
  return checks;
}

std::string failure_of_card(const cuda::GpuId& gpu, std::string_view reason) {
  return fmt::format("cuda:{} ({}) failed its check: {}", gpu.index, gpu.name, reason);
}

}  // namespace

GpuVerdict check_gpu(const cuda::GpuId& gpu) {
  const Descriptor input = Descriptor::open("/dev/null", O_RDONLY);
  const Descriptor output(memfd_create("gpu-check", MFD_CLOEXEC));
  const Descriptor messages(memfd_create("gpu-check-log", MFD_CLOEXEC));
  const int status =
      wait_for(spawn({checking_program(), "--check-gpu", std::to_string(gpu.index)},
                     {input.get(), output.get(), messages.get()}, "install kbit again"));

  GpuVerdict verdict;
  std::string reason;
  if (status == 0) {
    verdict.checks = parse_gpu_checks(last_line_in(output));
    const auto wrong = std::ranges::find(verdict.checks, false, &KernelCheck::ok);
    if (wrong == verdict.checks.end()) {
      store_verdict(gpu, kGpuPassed);
      return verdict;
    }
    reason = fmt::format("it gives wrong results: '{}' is off by {:.3g}, and the limit is {:.3g}",
                         wrong->kernel, wrong->error, wrong->limit);
  } else if (status == 128 + SIGALRM) {
    reason = fmt::format("it did not finish in {} s", kGpuCheckSeconds);
  } else {
    reason = last_line_in(messages);
    constexpr std::string_view kLabel = "error: ";
    if (reason.starts_with(kLabel)) reason.erase(0, kLabel.size());
    if (status > 128)
      reason = trim(fmt::format("it crashed ({}) {}", strsignal(status - 128), reason));
  }
  const bool is_final = status == 0 || status == 128 + SIGALRM;
  store_verdict(gpu, fmt::format("{}{}", is_final ? kGpuFailed : kGpuUndecided, reason));
  verdict.failure = failure_of_card(gpu, reason);
  return verdict;
}

std::string gpu_failure(const cuda::GpuId& gpu) {
  const std::optional<fs::path> path = verdict_path(gpu);
  std::error_code unreadable;
  const std::string stored = path && fs::exists(*path, unreadable) ? read_file(*path) : "";
  if (stored == kGpuPassed) return "";
  if (stored.starts_with(kGpuFailed)) return failure_of_card(gpu, stored.substr(kGpuFailed.size()));
  log::info("checking {} against the reference before its first use", gpu.name);
  return check_gpu(gpu).failure;
}

}  // namespace kbit
