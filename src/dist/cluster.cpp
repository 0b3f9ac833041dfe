#include "dist/cluster.h"

#include <algorithm>
#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <functional>

#include <sys/prctl.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/interrupt.h"
#include "base/log.h"
#include "base/os/machine.h"
#include "dist/cores.h"
#include "dist/launched_ranks.h"
#include "kbit/ranks.h"

namespace kbit {
namespace {

constexpr int kDataTag = 0;
constexpr int kHeartbeatTag = 1;
constexpr double kHeartbeatSeconds = 0.1;
/// How long rank 0's main thread has to notice a loss before the watchdog exits the process.
constexpr double kGraceSeconds = 5;
constexpr const char* kLossCure = "all ranks stop";

void sleep_seconds(double seconds) {
  std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
}

/// Backs off while polling: ranks in lockstep wait for microseconds, and idle ones for hours.
void pause_after(double waited) {
  if (waited < 0.02) return std::this_thread::yield();
  sleep_seconds(std::min(waited / 200, 0.002));
}

/// Blocks termination signals, so that threads started meanwhile inherit the mask. The signals then
/// reach the main thread, where they can interrupt a blocking read.
class BlockedSignals {
 public:
  BlockedSignals() {
    sigset_t signals;
    sigemptyset(&signals);
    for (const int signal : {SIGINT, SIGTERM, SIGHUP}) sigaddset(&signals, signal);
    pthread_sigmask(SIG_BLOCK, &signals, &before_);
  }
  BlockedSignals(const BlockedSignals&) = delete;
  BlockedSignals& operator=(const BlockedSignals&) = delete;
  ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace

Cluster::Cluster(int ranks, double timeout) : mpi_(load_mpi()), timeout_(timeout) {
  if (launched_ranks(ranks) == 1) launcher_ = std::make_unique<OwnLauncher>(mpi_, ranks);
  if (has_own_launcher()) prctl(PR_SET_PDEATHSIG, SIGKILL);
  const BlockedSignals blocked;
  watchdog_ = std::jthread([this](const std::stop_token& stop) { watchdog(stop); });
  try {
    world_ = mpi_.start();
    bind_cores();
  } catch (const std::runtime_error& failure) {
    throw error("MPI did not start: {}", failure.what());
  }
  if (size() != ranks) {
    throw error("the launcher started {} ranks, but {} sees {}", ranks, mpi_.version(), size())
        .cure("use that MPI's own mpirun, or srun --mpi=pmix");
  }
  handshake();
  phase_ = Phase::running;
}

Cluster::~Cluster() {
  is_loss_known_ = true;
  is_lost_ ? send_final_heartbeat(Heartbeat::Kind::failed, {}, 0.5)
           : send_final_heartbeat(Heartbeat::Kind::leaving, {}, timeout_);
  if (is_lost_) return;
  phase_ = Phase::finishing;
  const std::lock_guard lock(mpi_mutex_);
  mpi_.finish();
  if (launcher_) launcher_->release();
}

void Cluster::bind_cores() {
  on_host_ = mpi_.place_on_host(0);
  // A launcher may have bound the ranks already, alone or in groups.
  const std::vector<Core> cores = allowed_cores();
  std::string cpus;
  for (const Core& core : cores) cpus += fmt::format("{},", core.cpus.front());
  const Mpi::Place place = mpi_.place_on_host(std::hash<std::string>()(cpus) % (1U << 30));
  const int allowed = default_threads().value;
  set_affinity(cores_for_rank(cores, place.index, place.count));
  const bool has_quota = allowed < std::ssize(cores);
  threads_ = has_quota ? std::clamp(allowed / on_host_.count, 1, default_threads().value)
                       : default_threads().value;
}

void Cluster::handshake() {
  std::vector<Peer> peers(rank() == 0 ? size() - 1 : 1);
  Message own = Message().put(getpid(), host_name());
  if (rank() != 0) send(own, 0);
  for (int i = 0; i < std::ssize(peers); ++i) {
    peers[i].rank = rank() == 0 ? i + 1 : 0;
    Message theirs = receive(peers[i].rank);
    peers[i].process = theirs.take<pid_t>();
    peers[i].host = theirs.take<std::string>();
  }
  if (rank() == 0) send(own, 1, size());
  peers_ = std::move(peers);
}

std::string Cluster::name_of(int rank) const {
  const auto peer = std::ranges::find(peers_, rank, &Peer::rank);
  if (peer != peers_.end()) return fmt::format("rank {} on {}", rank, peer->host);
  // A worker knows no other worker's host.
  return fmt::format("rank {}{}", rank, rank == world_.index ? " on " + host_name() : "");
}

void Cluster::exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) {
  check();
  // The peer of the latest MPI call is the one to blame if that call throws.
  int latest_peer = 0;
  const auto start = [&](std::span<const Transfer> transfers, auto call) {
    // MPI takes byte counts as an int.
    constexpr size_t kMaxBytes = 1 << 30;
    for (const auto& [peer, data, bytes] : transfers) {
      latest_peer = peer;
      for (size_t done = 0; done < bytes; done += kMaxBytes) {
        requests_.emplace_back(peer,
                               (mpi_.*call)(peer, kDataTag, static_cast<std::byte*>(data) + done,
                                            static_cast<int>(std::min(bytes - done, kMaxBytes))));
      }
    }
  };
  try {
    std::unique_lock lock(mpi_mutex_);
    start(receives, &Mpi::receive);
    start(sends, &Mpi::send);
    for (const Stopwatch clock; !is_lost_; lock.lock()) {
      std::erase_if(requests_, [&](const std::pair<int, Mpi::Request>& request) {
        latest_peer = request.first;
        return mpi_.is_done(request.second);
      });
      if (requests_.empty()) return;
      lock.unlock();
      pause_after(clock.seconds());
    }
  } catch (const std::runtime_error& failure) {
    mark_lost(fmt::format("the link to {} failed: {}", name_of(latest_peer), failure.what()));
  }
  // MPI must not run again, since it would touch the memory of the transfers that it still has.
  const std::lock_guard lock(mpi_mutex_);
  has_open_transfers_ = true;
  check();
}

void Cluster::abandon() {
  mark_lost("the ranks are out of step after an earlier error");
  is_loss_known_ = true;
}

std::exception_ptr Cluster::loss() const {
  return is_lost_ ? std::make_exception_ptr(RankLost(loss_, kLossCure)) : nullptr;
}

void Cluster::check() {
  if (!is_lost_) return;
  is_loss_known_ = true;
  throw RankLost(loss_, kLossCure);
}

void Cluster::mark_lost(const std::string& cause) {
  std::call_once(is_first_loss_, [&] {
    loss_ = cause;
    is_lost_ = true;
  });
}

void Cluster::fail(const std::string& message) {
  send_final_heartbeat(Heartbeat::Kind::failed, message, timeout_);
  // Rank 0 has ended the process by now, unless it is out of reach.
  exit_with(message);
}

void Cluster::exit_with(const std::string& message) {
  log::write(LogLevel::error,
             rank() == 0 ? message : fmt::format("{}: {}", name_of(rank()), message));
  launcher_.reset();
  _exit(EXIT_FAILURE);
}

void Cluster::send_final_heartbeat(Heartbeat::Kind kind, const std::string& text, double seconds) {
  {
    const std::lock_guard lock(mpi_mutex_);
    status_.kind = kind;
    text.copy(status_.text.data(), status_.text.size() - 1);
  }
  const auto is_over = [&](Peer& peer) {
    receive_heartbeats(peer);
    send_heartbeat(peer);
    if (!peer.sent_final_heartbeat || peer.sending) return false;
    return peer.has_left || (kind == Heartbeat::Kind::failed && rank() == 0);
  };
  for (const Stopwatch clock; clock.seconds() < seconds; sleep_seconds(0.001)) {
    const std::lock_guard lock(mpi_mutex_);
    if (has_open_transfers_ || (kind == Heartbeat::Kind::leaving && is_lost_)) return;
    if (std::ranges::count_if(peers_, is_over) == std::ssize(peers_)) return;
  }
  mark_lost("the ranks did not end together");
}

void Cluster::watchdog(const std::stop_token& stop) {
  constexpr double kStartSeconds = 60;
  double stuck = 0;
  int unnoticed = 0;
  for (std::mutex idle; !stop.stop_requested();) {
    std::unique_lock lock(idle);
    std::condition_variable_any().wait_for(
        lock, stop, std::chrono::duration<double>(kHeartbeatSeconds), [] { return false; });
    stuck = phase_ == Phase::running ? 0 : stuck + kHeartbeatSeconds;
    if (stuck > std::max(timeout_, kStartSeconds)) {
      exit_with(fmt::format("the ranks did not all {} within {:.0f} s{}",
                            phase_ == Phase::starting ? "start" : "end", stuck,
                            launcher_ ? ": " + launcher_->error_output() : ""));
    }
    if (phase_ != Phase::running) continue;
    exchange_heartbeats();
    if (!is_lost_ || is_loss_known_) continue;
    if (rank() != 0 || ++unnoticed * kHeartbeatSeconds > kGraceSeconds)
      exit_with(RankLost(loss_, kLossCure).what());
    // The cause is logged now, since an external launcher may kill this rank before it can exit.
    if (unnoticed == 1 && !launcher_) log::warning("{}", loss_);
  }
}

void Cluster::exchange_heartbeats() {
  // If the lock times out, MPI is stuck, and every peer counts as silent.
  const std::unique_lock lock(mpi_mutex_, std::chrono::milliseconds(20));
  constexpr double kShutdownTimeoutSeconds = 0.7;
  const bool is_shutting_down =
      rank() == 0 && !launcher_ && (expects_end_ || interrupt_requested());
  for (Peer& peer : peers_) {
    const double silence = ++peer.silence * kHeartbeatSeconds;
    if (lock && !has_open_transfers_ && phase_ == Phase::running) {
      receive_heartbeats(peer);
      send_heartbeat(peer);
    }
    // Workers that rank 0 started die with it. They ignore its silence, since it may be suspended.
    if (peer.has_left || has_own_launcher()) continue;
    if (launcher_ && kill(peer.process, 0) != 0) mark_lost(name_of(peer.rank) + " has died");
    if (peer.silence > 0 && silence > (is_shutting_down ? kShutdownTimeoutSeconds : timeout_)) {
      mark_lost(is_shutting_down
                    ? name_of(peer.rank) + " has died"
                    : format_message("{} has been silent for {} s (--distributed-timeout-seconds)",
                                     name_of(peer.rank), timeout_));
    }
  }
}

void Cluster::receive_heartbeats(Peer& peer) {
  try {
    while (!peer.has_left) {
      if (!peer.receiving)
        peer.receiving = mpi_.receive(peer.rank, kHeartbeatTag, &peer.incoming, sizeof(Heartbeat));
      if (!mpi_.is_done(*peer.receiving)) return;
      peer.receiving.reset();
      peer.silence = 0;
      const Heartbeat::Kind kind = peer.incoming.kind;
      if (kind == Heartbeat::Kind::failed && rank() != 0) _exit(EXIT_FAILURE);
      if (kind == Heartbeat::Kind::failed)
        mark_lost(fmt::format("{} failed: {}", name_of(peer.rank), peer.incoming.text.data()));
      if (kind == Heartbeat::Kind::signalled)
        std::call_once(is_signalled_, [] { kill(getpid(), SIGTERM); });
      peer.has_left = kind == Heartbeat::Kind::leaving;
    }
  } catch (const std::runtime_error& failure) {
    mark_lost(fmt::format("the link to {} failed: {}", name_of(peer.rank), failure.what()));
  }
}

void Cluster::send_heartbeat(Peer& peer) {
  try {
    if (peer.sending && !mpi_.is_done(*peer.sending)) return;
    peer.sending.reset();
    if (peer.sent_final_heartbeat) return;
    peer.outgoing = status_;
    peer.sent_final_heartbeat = status_.kind != Heartbeat::Kind::alive;
    // A worker forwards its signal, since only rank 0 can shut the run down cleanly.
    if (!peer.sent_final_heartbeat && rank() != 0 && interrupt_requested())
      peer.outgoing.kind = Heartbeat::Kind::signalled;
    peer.sending = mpi_.send(peer.rank, kHeartbeatTag, &peer.outgoing, sizeof(Heartbeat));
  } catch (const std::runtime_error& failure) {
    mark_lost(fmt::format("the link to {} failed: {}", name_of(peer.rank), failure.what()));
  }
}

}  // namespace kbit
