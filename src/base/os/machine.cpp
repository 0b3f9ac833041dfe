#include "base/os/machine.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <map>
#include <set>
#include <sstream>
#include <thread>
#include <vector>

#include <fmt/core.h>
#include <sched.h>
#include <unistd.h>

#include "base/files.h"
#include "base/message.h"
#include "base/strings.h"

namespace kbit {
namespace {

std::string first_line(const fs::path& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

// Returns the value on the line "key : value" of a file in /proc.
std::string proc_field(const char* path, std::string_view key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(key)) return std::string(trim(line.substr(line.find(':') + 1)));
  }
  return {};
}

// Returns the process's cgroup and its ancestors, under cgroup v2 and under v1's `controller`.
std::vector<fs::path> cgroup_folders(const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream file("/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const size_t first = line.find(':') + 1;
    const size_t second = line.find(':', first);
    const std::string names = line.substr(first, second - first);
    if (!names.empty() && ("," + names + ",").find("," + controller + ",") == std::string::npos) {
      continue;
    }
    folders.push_back(fs::path("/sys/fs/cgroup") / names);
    for (const fs::path& part : fs::path(line.substr(second + 1)).relative_path()) {
      folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

// Returns 0 if the file is absent or says "max".
std::uint64_t number_in(const fs::path& path) {
  return std::strtoull(first_line(path).c_str(), nullptr, 10);
}

// Returns the memory that a cgroup and its descendants use, less the reclaimable page cache.
std::uint64_t cgroup_memory_in_use(const fs::path& folder) {
  std::map<std::string, std::uint64_t> stats;
  std::ifstream file(folder / "memory.stat");
  for (std::string key; file >> key;) file >> stats[key];
  const bool is_version_2 = !first_line(folder / "memory.current").empty();
  const std::uint64_t used =
      number_in(folder / (is_version_2 ? "memory.current" : "memory.usage_in_bytes"));
  // Shared memory and tmpfs are on neither list of files, and rightly count as used.
  const std::uint64_t reclaimable =
      is_version_2 ? stats["active_file"] + stats["inactive_file"] + stats["slab_reclaimable"]
                   : stats["total_active_file"] + stats["total_inactive_file"];
  return used - std::min(used, reclaimable);
}

}  // namespace

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

Choice<int> default_threads() {
  Choice<int> choice{std::max(1, static_cast<int>(std::thread::hardware_concurrency())),
                     "one for each CPU"};
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) {
    std::set<std::string> cores;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (!CPU_ISSET(cpu, &allowed)) continue;
      const std::string siblings = first_line(
          fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu));
      cores.insert(siblings.empty() ? std::to_string(cpu) : siblings);
    }
    choice = {static_cast<int>(cores.size()), "one for each core that this process may use"};
  }
  for (const fs::path& folder : cgroup_folders("cpu")) {
    std::istringstream text(first_line(folder / "cpu.max") +
                            first_line(folder / "cpu.cfs_quota_us") + " " +
                            first_line(folder / "cpu.cfs_period_us"));
    double quota = 0;
    double period = 0;
    if (text >> quota >> period && quota > 0 && std::ceil(quota / period) < choice.value) {
      choice = {static_cast<int>(std::ceil(quota / period)), "the cgroup's CPU quota"};
    }
  }
  return choice;
}

Choice<std::uint64_t> memory_budget(std::uint64_t max_memory) {
  Choice<std::uint64_t> budget{
      static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)),
      "the machine's memory"};
  const auto limit = [&](std::uint64_t bytes, const char* reason) {
    if (bytes < budget.value) budget = {bytes, reason};
  };
  const std::string available = proc_field("/proc/meminfo", "MemAvailable");
  if (!available.empty())
    limit(std::strtoull(available.c_str(), nullptr, 10) * 1024, "the memory available now");
  for (const fs::path& folder : cgroup_folders("memory")) {
    // Past memory.high, the kernel slows a process down until it hardly runs.
    for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
      const std::uint64_t most = number_in(folder / name);
      if (most == 0) continue;
      limit(most - std::min(most, cgroup_memory_in_use(folder)),
            "what is left of the cgroup's memory limit");
    }
  }
  if (max_memory != 0) limit(max_memory, spell_options("--max-memory"));
  return budget;
}

std::string cpu_name() {
  const std::string name = proc_field("/proc/cpuinfo", "model name");
  return name.empty() ? "unknown" : name;
}

}  // namespace kbit
