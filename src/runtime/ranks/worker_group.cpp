#include "runtime/ranks/worker_group.h"

#include <cstdlib>
#include <thread>

#include <nlohmann/json.hpp>

#include "base/log.h"
#include "dist/cluster.h"
#include "dist/launched_ranks.h"
#include "kbit/ranks.h"
#include "model/adapter/resizing.h"
#include "model/digest.h"
#include "model/loading/checkpoint.h"
#include "model/loading/loader.h"
#include "model/loading/sharding.h"
#include "runtime/devices.h"
#include "runtime/ranks/driver.h"
#include "runtime/ranks/gpu_assignment.h"
#include "runtime/ranks/worker.h"

namespace kbit::ranks {
namespace {

/// How a module is stored under the driver's options. Workers need nothing else from the options.
struct ModuleStorage {
  Storage storage;
  int block_size;
  MatrixFormat format;
  DType dtype;
  DType bias_dtype;
  bool nested;
  QuantMethod method;
  bool has_merged_update;
};

struct ModelDigest {
  std::uint64_t config;
  std::uint64_t weights;
};

ModelDigest digest_of(const Config& config, const LoadPlan& plan) {
  return {std::hash<std::string>()(config.json().dump()), model_digest(plan)};
}

/// A hash of the program's version and its arguments.
size_t digest_of_command(const Cluster& cluster) {
  const std::string words = has_own_launcher() || launched_ranks(cluster.size()) == 1
                                ? std::string(1, '\0')
                                : read_file("/proc/self/cmdline");
  return std::hash<std::string>()(std::string(version()) + words.substr(words.find('\0')));
}

std::unique_ptr<Backend> open_own_device(const Cluster& cluster, const std::string& kind, int gpu,
                                         int threads) {
  if (threads == 0) threads = cluster.threads();
  if (kind != "cuda") return open_checked_device(kind, threads);
  try {
    return open_checked_device(fmt::format("cuda:{}", gpu), threads);
  } catch (const UnusableGpu&) {
    throw;
  } catch (const Error& failure) {
    throw error("each rank takes a GPU of its own, but {}", failure.cause())
        .cure("start no more ranks on a host than it has GPUs, or use --device cpu");
  }
}

/// Replies to the driver, starting with why this rank's GPU is unusable. If it is, returns null.
std::unique_ptr<Backend> handle_open_device(Cluster& cluster, Message& command) {
  const auto kind = command.take<std::string>();
  const int gpu = command.take<std::vector<int>>().at(cluster.rank());
  std::unique_ptr<Backend> backend;
  try {
    backend = open_own_device(cluster, kind, gpu, command.take<int>());
  } catch (const UnusableGpu& failure) {
    cluster.send(Message().put(failure.cause(), failure.cure()), 0);
    return nullptr;
  }
  const auto [bytes, reason] =
      budget_of_rank(*backend, command.take<std::uint64_t>(), cluster.on_host().count);
  cluster.send(
      Message().put(std::string(), digest_of_command(cluster), backend->info().isa, bytes, reason),
      0);
  return backend;
}

/// Opens a device of that kind on every rank, and returns the smallest budget. After an
/// UnusableGpu, the ranks are still in lockstep.
Choice<std::uint64_t> open_all_devices(Cluster& cluster, const std::string& kind,
                                       const LoadOptions& options,
                                       std::shared_ptr<Backend>& backend) {
  const std::vector<int> gpus =
      kind == "cuda" ? assign_gpus(cluster) : std::vector<int>(cluster.size());
  cluster.send(Message().put(Command::open_device, kind, gpus, options.threads, options.max_memory),
               1, cluster.size());
  std::vector<Message> replies;
  const auto receive_replies = [&] {
    for (int rank = 1; rank < cluster.size(); ++rank) replies.push_back(cluster.receive(rank));
  };
  try {
    backend = open_own_device(cluster, kind, gpus[0], options.threads);
  } catch (const UnusableGpu&) {
    receive_replies();
    throw;
  }
  receive_replies();
  Choice<std::uint64_t> budget =
      budget_of_rank(*backend, options.max_memory, cluster.on_host().count);
  for (int rank = 1; rank < cluster.size(); ++rank) {
    Message& reply = replies[rank - 1];
    if (const auto failure = reply.take<std::string>(); !failure.empty()) {
      throw UnusableGpu(fmt::format("on {}, {}", cluster.name_of(rank), failure),
                        reply.take<std::string>());
    }
    if (reply.take<size_t>() != digest_of_command(cluster)) {
      throw error("{} has other arguments than rank 0, or another version of kbit",
                  cluster.name_of(rank))
          .cure("start all ranks with one command");
    }
    // Ranks must round alike, or their MoE routers would choose different experts.
    if (const auto isa = reply.take<std::string>(); isa != backend->info().isa) {
      throw error("{} computes with {}, and rank 0 with {}", cluster.name_of(rank), isa,
                  backend->info().isa)
          .cure("use devices of one kind, or set KBIT_ISA to one that all CPUs have");
    }
    if (const auto bytes = reply.take<std::uint64_t>(); bytes < budget.value)
      budget = {bytes, reply.take<std::string>()};
  }
  return budget;
}

void handle_load(Cluster& cluster, Message& command, Backend& backend) {
  const auto name = command.take<std::string>();
  const Repository repository = Repository::open(name, command.take<std::string>());
  Config config = read_model_config(repository);
  auto tensors =
      command.take<bool>() ? std::nullopt : std::optional(read_model_tensors(repository));
  const auto adapter = command.take<std::string>();
  const auto revision = command.take<std::string>();
  if (const auto resizing = adapter.empty() ? std::nullopt
                                            : VocabResize::of(Repository::open(adapter, revision),
                                                              Architecture(config, &repository))) {
    config = resizing->applied_to(config);
    if (tensors) resizing->apply_to(*tensors);
  }
  if (const auto head = command.take<std::string>(); !head.empty()) {
    config = ScoreHead::read(Config(Json::parse(head), "rank 0's score head"), 1)
                 .applied_to(config, family_of(config));
  }
  const Architecture architecture(config, &repository);
  LoadPlan plan = make_plan(architecture, tensors ? &*tensors : nullptr, QuantPolicy::as_stored());
  const auto choices = command.take<std::vector<ModuleStorage>>();
  for (size_t i = 0; i < std::min(choices.size(), plan.modules.size()); ++i) {
    ModulePlan& module = plan.modules[i];
    module.storage = choices[i].storage;
    module.block_size = choices[i].block_size;
    module.format = choices[i].format;
    module.dtype = choices[i].dtype;
    module.bias_dtype = choices[i].bias_dtype;
    module.nested = choices[i].nested;
    module.method = choices[i].method;
    module.has_merged_update = choices[i].has_merged_update;
  }
  cluster.send(Message().put(digest_of(config, plan)), 0);
  // The driver sends the next message only if all digests agree.
  const auto ranks = cluster.receive(0).take<int>();
  assign_rank(plan, cluster.rank() % ranks, ranks);
  run_worker(cluster, plan, backend);
}

void serve_commands(Cluster& cluster) {
  set_log_level(LogLevel::error);
  // Heartbeats forward a worker's signals to the driver.
  const InterruptHold hold;
  try {
    for (std::unique_ptr<Backend> backend;;) {
      Message command = cluster.receive(0);
      const auto kind = command.take<Command>();
      if (kind == Command::quit) return;
      if (kind == Command::list_gpus) handle_list_gpus(cluster);
      if (kind == Command::open_device) backend = handle_open_device(cluster, command);
      if (kind == Command::load) handle_load(cluster, command, *std::exchange(backend, nullptr));
    }
  } catch (const RankLost& loss) {
    cluster.fail(loss.cause());
  } catch (const std::bad_alloc&) {
    cluster.fail("out of memory");
  } catch (const std::exception& failure) {
    cluster.fail(failure.what());
  }
}

/// MPI starts once in a process, so the ranks stay until it exits.
struct ClusterSession {
  ClusterSession(int ranks, double timeout) : cluster(ranks, timeout) {}
  ClusterSession(const ClusterSession&) = delete;
  ClusterSession& operator=(const ClusterSession&) = delete;
  ~ClusterSession() {
    try {
      if (cluster.rank() == 0) cluster.send(Message().put(Command::quit), 1, cluster.size());
    } catch (const RankLost&) {
      // The cluster's destructor ends the workers.
    }
  }

  Cluster cluster;
  std::weak_ptr<void> claim;
};

/// Returns only on rank 0. Workers serve commands here, and then exit.
ClusterSession& join_cluster(int ranks, const LoadOptions& options) {
  if (const int launched = launched_ranks(ranks); launched != 1 && launched != ranks) {
    throw error("the options ask for {} ranks, but the launcher started {}", ranks, launched)
        .cure("make its -n equal to --tensor-parallel-size times --data-parallel-size");
  }
  static ClusterSession session(ranks, options.distributed_timeout_seconds);
  if (session.cluster.rank() == 0) return session;
  serve_commands(session.cluster);
  std::exit(EXIT_SUCCESS);
}

}  // namespace

int count_ranks(const LoadOptions& options, int data_parallel_size) {
  constexpr std::int64_t kMaxRanks = 4096;
  const int tensor = options.tensor_parallel_size;
  if (tensor < 1 || data_parallel_size < 1 ||
      std::int64_t{tensor} * data_parallel_size > kMaxRanks) {
    throw error("--tensor-parallel-size is {} and --data-parallel-size is {}", tensor,
                data_parallel_size)
        .cure("give numbers from 1 whose product is {} at most", kMaxRanks);
  }
  if (!(options.distributed_timeout_seconds >= 1)) {
    throw error("--distributed-timeout-seconds is {}", options.distributed_timeout_seconds)
        .cure("set it to 1 or more");
  }
  return tensor * data_parallel_size;
}

Choice<std::uint64_t> budget_of_rank(const Backend& backend, std::uint64_t max_memory,
                                     int ranks_on_host) {
  Choice<std::uint64_t> own = backend.memory_budget(max_memory);
  if (ranks_on_host == 1 || !backend.capabilities().host_memory) return own;
  const auto [bytes, reason] = backend.memory_budget(0);
  if (own.value < bytes / ranks_on_host) return own;
  return {bytes / ranks_on_host, fmt::format("{}, divided among {} ranks", reason, ranks_on_host)};
}

WorkerGroup::WorkerGroup(const LoadOptions& options, int data_parallel_size,
                         std::shared_ptr<Backend>& backend) {
  if (options.device.starts_with("cuda:")) {
    throw error("--device {} names one GPU, but each rank takes its own", options.device)
        .cure("use --device cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES");
  }
  const DeviceInfo device = backend->info();
  const std::string kind = device.device.substr(0, device.device.find(':'));
  backend.reset();
  const int ranks = count_ranks(options, data_parallel_size);
  ClusterSession& session = join_cluster(ranks, options);
  Cluster& cluster = session.cluster;
  if (cluster.size() != ranks || !session.claim.expired()) {
    throw error("this process has {} ranks, for one model at a time", cluster.size())
        .cure("use a process for each model that has several ranks");
  }
  cluster_ = &cluster;
  session.claim = claim_ = std::make_shared<int>();
  if (launched_ranks(ranks) > 1 && options.threads == 0 && kind == "cpu" &&
      cluster.threads() == 1 &&
      static_cast<int>(std::thread::hardware_concurrency()) > 2 * cluster.on_host().count)
    log::info("note: each rank has one core; for more, give mpirun --bind-to none, or srun -c N");

  in_lockstep(cluster, [&] {
    try {
      budget_ = open_all_devices(cluster, kind, options, backend);
    } catch (const UnusableGpu& failure) {
      if (options.device != "auto") throw;
      warn_of_cpu_fallback(failure);
      budget_ = open_all_devices(cluster, "cpu", options, backend);
    }
  });
}

std::unique_ptr<Decoder> WorkerGroup::load(const Repository& repository, const Repository* resizer,
                                           const ScoreHead* head, const Config& config,
                                           const LoadPlan& plan, bool is_dummy,
                                           Backend& backend) const {
  Cluster& cluster = *cluster_;
  std::vector<ModuleStorage> choices;
  choices.reserve(plan.modules.size());
  for (const ModulePlan& module : plan.modules)
    choices.push_back({module.storage, module.block_size, module.format, module.dtype,
                       module.bias_dtype, module.nested, module.method, module.has_merged_update});
  // Unlike a forward pass, loading may take minutes, so interrupts are not deferred.
  try {
    cluster.send(Message().put(Command::load, repository.name(), repository.commit().value_or(""),
                               is_dummy, resizer != nullptr ? resizer->name() : "",
                               resizer != nullptr ? resizer->commit().value_or("") : "",
                               head != nullptr ? head->to_json().dump() : "", choices),
                 1, cluster.size());
    const ModelDigest own = digest_of(config, plan);
    for (int rank = 1; rank < cluster.size(); ++rank) {
      const auto theirs = cluster.receive(rank).take<ModelDigest>();
      if (theirs.config == own.config && theirs.weights == own.weights) continue;
      throw error("{} finds another model at {} than rank 0 does: its {}", cluster.name_of(rank),
                  repository.name(),
                  theirs.config != own.config ? "config.json differs" : "weights differ")
          .cure("give every host the same files under that name");
    }
    cluster.send(Message().put(plan.ranks), 1, cluster.size());
    return std::make_unique<DriverDecoder>(cluster, plan, load_parameters(plan, backend), backend);
  } catch (...) {
    cluster.abandon();
    throw;
  }
}

std::exception_ptr WorkerGroup::loss() const {
  return cluster_->loss();
}

void WorkerGroup::expect_end() const {
  cluster_->expect_end();
}

}  // namespace kbit::ranks

void kbit::join_ranks(const LoadOptions& options, int data_parallel_size) {
  const int count = ranks::count_ranks(options, data_parallel_size);
  if (count == 1 &&
      options.distributed_timeout_seconds != LoadOptions().distributed_timeout_seconds)
    log::info("note: --distributed-timeout-seconds has no effect with one rank");
  const int launched = launched_ranks(count);
  if (launched == 1) {
    if (const int tasks = launched_ranks(1); tasks > 1)
      log::info("note: each of Slurm's {} tasks that runs this command starts {} ranks of its own",
                tasks, count);
    return;
  }
  if (count > 1) {
    ranks::join_cluster(count, options);
    return;
  }
  log::warning(
      "each of the launcher's {0} processes does all the work; to divide it, add "
      "--tensor-parallel-size {0}",
      launched);
}
