#include "dist/launcher.h"

#include <array>
#include <csignal>
#include <cstdlib>
#include <optional>
#include <sstream>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/os/installation.h"
#include "base/os/machine.h"
#include "base/os/modules.h"
#include "base/os/process.h"
#include "base/strings.h"

namespace kbit {
namespace {

constexpr const char* kOwnLauncherVariable = "KBIT_OWN_LAUNCHER";

/// The options that keep the ranks on this host, even inside a batch job, and that leave it to rank
/// 0 to report a dead rank. Open MPI 5 has another runtime, PRRTE, which refuses those of
/// version 4.
const char* runtime_options(const Mpi& mpi) {
  if (mpi.version().starts_with("Open MPI v4.") || mpi.version().starts_with("Open MPI v3.")) {
    return "--enable-recovery --mca plm isolated --mca ras ^slurm --mca oob_tcp_if_include lo "
           "--mca odls_base_sigkill_timeout 0 --mca btl self,vader";
  }
  // PRRTE needs a remote shell even if it starts none.
  return "--runtime-options recoverable --prtemca plm ssh --prtemca plm_ssh_agent false "
         "--prtemca ras ^slurm --mca btl self,sm";
}

/// The mpirun command line. It holds no user input, since workers get their commands over MPI.
std::vector<std::string> launch_command(const Mpi& mpi, int ranks) {
  std::istringstream options(fmt::format(
      "--allow-run-as-root --oversubscribe --bind-to none --host localhost --mca pml ob1 {}",
      runtime_options(mpi)));
  std::vector<std::string> words{mpi.open_mpi_launcher()};
  for (std::string word; options >> word;) words.push_back(word);
  words.insert(
      words.end(),
      {"-n", "1", "/bin/sh", "-c", R"(env -0; printf '\0\n'; read ending || kill $PPID)", ":", "-n",
       std::to_string(ranks - 1), "-x", fmt::format("{}=1", kOwnLauncherVariable), "-x",
       "LD_PRELOAD=" + environment("LD_PRELOAD").value_or(""), program_path(), "--follow",
       std::to_string(ranks)});
  return words;
}

/// The variables that make mpirun listen on the loopback address only.
std::vector<std::string> loopback_variables() {
  const fs::path library = module_path("loopback");
  if (!fs::exists(library))
    throw error("this installation of kbit has no {}", library.string()).cure("install kbit again");
  // LD_PRELOAD cannot hold a path with a space, but the search path can.
  const std::optional<std::string> folders = environment("LD_LIBRARY_PATH");
  return {"LD_PRELOAD=" + library.filename().string(),
          "LD_LIBRARY_PATH=" + (folders ? *folders + ":" : "") + library.parent_path().string()};
}

/// Removes the address of an outer PMIx server, such as that of `srun --mpi=pmix`, which MPI would
/// contact in place of kbit's own mpirun. PMIx's settings stay.
void leave_outer_pmix_job() {
  std::vector<std::string> names;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view variable = *entry;
    if (variable.starts_with("PMIX_") && !variable.starts_with("PMIX_MCA_") &&
        !variable.starts_with("PMIX_PREFIX=") && !variable.starts_with("PMIX_INSTALL_PREFIX="))
      names.emplace_back(variable.substr(0, variable.find('=')));
  }
  for (const std::string& name : names) unsetenv(name.c_str());
}

/// Returns the read end and the write end.
std::pair<Descriptor, Descriptor> make_pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw system_error("cannot make a pipe");
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

/// Reads the output of `env -0` up to its empty last entry and the newline after that, without
/// which Open MPI 5 holds the output back. Returns "" if the pipe closes first.
std::string read_variables(const Descriptor& pipe) {
  std::string text;
  while (!text.ends_with(std::string_view("\0\0\n", 3))) {
    std::array<char, 4096> part{};
    const ssize_t count = read(pipe.get(), part.data(), part.size());
    if (count == 0 || (count < 0 && errno != EINTR)) return {};
    if (count > 0) text.append(part.data(), count);
  }
  return text;
}

}  // namespace

Mpi& load_mpi() {
  constexpr Module kMpi{"mpi", "install MPI (libopenmpi-dev and openmpi-bin), and build kbit again",
                        "install the MPI that kbit was built with, or add it to LD_LIBRARY_PATH",
                        /*shares_symbols=*/true};
  return *kMpi.function<decltype(kbit_mpi)>("kbit_mpi")();
}

bool has_own_launcher() {
  return environment(kOwnLauncherVariable).has_value();
}

OwnLauncher::OwnLauncher(const Mpi& mpi, int ranks) : errors_(memfd_create("mpirun", MFD_CLOEXEC)) {
  const std::string mpirun = mpi.open_mpi_launcher();
  if (mpirun.empty()) {
    throw error("kbit starts ranks only with Open MPI, and was built with {}", mpi.version())
        .cure("start them yourself: mpiexec -n {} kbit ...", ranks);
  }
  if (environment("OMPI_COMM_WORLD_SIZE"))
    throw error("the options ask for {0} ranks, but mpirun started 1", ranks)
        .cure("give it -n {}", ranks);
  leave_outer_pmix_job();
  // NCCL's ranks meet through a socket, which would otherwise be on the network.
  setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  {
    auto [their_input, input] = make_pipe();
    auto [output, their_output] = make_pipe();
    process_ =
        spawn(launch_command(mpi, ranks), {their_input.get(), their_output.get(), errors_.get()},
              "install Open MPI's programs (openmpi-bin)", loopback_variables());
    input_ = std::move(input);
    output_ = std::move(output);
  }
  std::istringstream variables(read_variables(output_));
  if (variables.str().empty()) {
    stop();
    throw error("{} could not start the ranks: {}", mpirun, error_output())
        .cure("start them yourself: mpirun -n {} --bind-to none kbit ...", ranks);
  }
  for (std::string entry; std::getline(variables, entry, '\0');) {
    const size_t equals = entry.find('=');
    if (entry.starts_with("OMPI_") || entry.starts_with("PMIX_") || entry.starts_with("PRTE_"))
      setenv(entry.substr(0, equals).c_str(), entry.c_str() + equals + 1, 1);
  }
}

void OwnLauncher::release() {
  [[maybe_unused]] const ssize_t written = write(input_.get(), "\n", 1);
}

std::string OwnLauncher::error_output() const {
  std::string text(2048, '\0');
  text.resize(std::max<ssize_t>(0, pread(errors_.get(), text.data(), text.size(), 0)));
  return std::string(trim(text));
}

void OwnLauncher::stop() {
  constexpr double kKillAfterSeconds = 3;
  input_ = Descriptor();
  for (const Stopwatch clock; waitpid(process_, nullptr, WNOHANG) == 0;) {
    // The ranks die with their parent.
    if (clock.seconds() > kKillAfterSeconds) kill(process_, SIGKILL);
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

}  // namespace kbit
