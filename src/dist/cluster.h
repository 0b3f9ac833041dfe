#pragma once

#include <array>
#include <atomic>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "dist/launcher.h"
#include "dist/transport.h"

namespace kbit {

/// The MPI processes of a run. A watchdog thread in each exchanges heartbeats with rank 0, so that
/// no rank waits for ever on a dead one. A process can create only one Cluster in its lifetime.
///
/// Rank 0 reports all failures. Once it knows that a rank is lost, its transfers throw RankLost; if
/// it makes no transfer for a few seconds, it exits with the message. The others exit with it.
class Cluster final : public Transport {
 public:
  /// Joins the launcher's ranks, or starts its own, and pins this thread to this rank's cores. A
  /// rank that is silent for `timeout` seconds counts as lost.
  Cluster(int ranks, double timeout);
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;
  /// The destructor is a barrier for all ranks, unless one was lost.
  ~Cluster() override;

  int rank() const override { return world_.index; }
  int size() const override { return world_.count; }
  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) override;
  void abandon() override;

  /// This process's local rank, and the number of ranks on its host.
  const Mpi::Place& on_host() const { return on_host_; }
  /// The number of threads that this rank should run.
  int threads() const { return threads_; }
  /// A name for messages, such as "rank 1 on host".
  std::string name_of(int rank) const;

  /// A RankLost exception if a rank is lost, and otherwise null. Thread-safe.
  std::exception_ptr loss() const;
  /// Shortens the heartbeat timeout after a signal, which may come from a launcher that has lost a
  /// rank and is about to kill the rest.
  void expect_end() { expects_end_ = true; }
  /// Sends a worker's failure to rank 0, which reports it, and exits.
  [[noreturn]] void fail(const std::string& message);

 private:
  struct Heartbeat {
    enum class Kind { alive, signalled, failed, leaving } kind = Kind::alive;
    std::array<char, 1020> text{};
  };
  struct Peer {
    int rank = 0;
    pid_t process = 0;
    std::string host;
    Heartbeat outgoing;
    Heartbeat incoming;
    std::optional<Mpi::Request> sending;
    std::optional<Mpi::Request> receiving;
    /// Missed heartbeats. Counting them, not seconds, leaves out time that this process was
    /// suspended.
    std::atomic<int> silence{0};
    bool sent_final_heartbeat = false;
    std::atomic<bool> has_left{false};
  };

  void check();
  void bind_cores();
  void handshake();
  void watchdog(const std::stop_token& stop);
  void exchange_heartbeats();
  // The next two functions need `mpi_mutex_`.
  void receive_heartbeats(Peer& peer);
  void send_heartbeat(Peer& peer);
  void mark_lost(const std::string& cause);
  /// Sends all peers a final heartbeat, and waits up to `seconds` for theirs.
  void send_final_heartbeat(Heartbeat::Kind kind, const std::string& text, double seconds);
  [[noreturn]] void exit_with(const std::string& message);

  Mpi& mpi_;
  const double timeout_;
  std::unique_ptr<OwnLauncher> launcher_;
  Mpi::Place world_;
  Mpi::Place on_host_;
  int threads_ = 1;
  /// The open requests of `exchange`, each with its peer.
  std::vector<std::pair<int, Mpi::Request>> requests_;

  std::timed_mutex mpi_mutex_;
  /// Rank 0's peers are all the workers. A worker's only peer is rank 0.
  std::vector<Peer> peers_;
  Heartbeat status_;
  bool has_open_transfers_ = false;

  enum class Phase { starting, running, finishing };
  std::atomic<Phase> phase_{Phase::starting};
  std::atomic<bool> expects_end_{false};
  std::once_flag is_signalled_;
  std::once_flag is_first_loss_;
  /// The cause of the loss, which is constant once `is_lost_` is set.
  std::string loss_;
  std::atomic<bool> is_lost_{false};
  std::atomic<bool> is_loss_known_{false};
  std::jthread watchdog_;
};

}  // namespace kbit
