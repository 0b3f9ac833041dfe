#include "dist/launcher.h"

#include <array>
#include <csignal>
#include <cstdlib>
#include <sstream>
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

/// The mpirun command line. It holds no user input, since workers get their commands over MPI.
std::vector<std::string> launch_command(const std::string& mpirun, int ranks) {
  // --enable-recovery leaves it to rank 0 to report a dead rank. The other options keep the ranks
  // on this host and off the network, even inside a batch job.
  std::istringstream options(
      "--allow-run-as-root --oversubscribe --bind-to none --enable-recovery --host localhost "
      "--mca plm isolated --mca ras ^slurm --mca pml ob1 --mca btl self,vader "
      "--mca oob_tcp_if_include lo --mca odls_base_sigkill_timeout 0");
  std::vector<std::string> words{mpirun};
  for (std::string word; options >> word;) words.push_back(word);
  words.insert(
      words.end(),
      {"-n", "1", "/bin/sh", "-c", R"(env -0; printf '\0'; read ending || kill $PPID)", ":", "-n",
       std::to_string(ranks - 1), "-x", fmt::format("{}=1", kOwnLauncherVariable), program_path(),
       "--follow", std::to_string(ranks)});
  return words;
}

/// Returns the read end and the write end.
std::pair<Descriptor, Descriptor> make_pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw system_error("cannot make a pipe");
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

/// Reads the output of `env -0` up to its empty last entry. Returns "" if the pipe closes first.
std::string read_variables(const Descriptor& pipe) {
  std::string text;
  while (!text.ends_with(std::string(2, '\0'))) {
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

int launched_ranks() {
  // The count is read once, since an OwnLauncher later sets the same variables.
  static const int kCount = [] {
    for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
      if (const auto value = environment(name))
        return std::max(1, to_number<int>(*value).value_or(1));
    }
    return 1;
  }();
  return kCount;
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
  {
    auto [their_input, input] = make_pipe();
    auto [output, their_output] = make_pipe();
    process_ =
        spawn(launch_command(mpirun, ranks), {their_input.get(), their_output.get(), errors_.get()},
              "install Open MPI's programs (openmpi-bin)");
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
    if (entry.starts_with("OMPI_") || entry.starts_with("PMIX_"))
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
