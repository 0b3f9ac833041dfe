#pragma once

#include <array>
#include <atomic>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "dist/launcher.h"
#include "dist/transport.h"

namespace kbit {

/// The processes of a run, over MPI. A thread of each exchanges signs of life with rank 0, so that
/// none waits for ever. A process can have only one, ever.
///
/// Rank 0 speaks for all. Once it knows of a loss, its transfers throw RankLost, and if it makes
/// none for a few seconds it exits with the message. The others exit when it does.
class Cluster final : public Transport {
 public:
  /// Joins the launcher's ranks, or starts its own, and moves this thread to its share of the
  /// cores. A rank that is silent for `timeout` seconds counts as lost.
  Cluster(int ranks, double timeout);
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;
  /// Unless one was lost, all ranks must get here.
  ~Cluster() override;

  int rank() const override { return world_.index; }
  int size() const override { return world_.count; }
  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) override;
  void abandon() override;

  /// Among the ranks of this host.
  const Mpi::Place& on_host() const { return on_host_; }
  /// This rank's share of those that the host can run.
  int threads() const { return threads_; }
  /// "rank 1 on host".
  std::string name_of(int rank) const;

  /// RankLost, if one is. Any thread may ask.
  std::exception_ptr loss() const;
  /// Says that a signal has come. It may be that of a launcher that has lost a rank and is about to
  /// kill the rest, so a short silence is then enough.
  void expect_end() { expects_end_ = true; }
  /// For the other ranks: has rank 0 report the failure, and exits.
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
    /// Counted in beats, so that time for which this process was suspended is no silence.
    std::atomic<int> silence{0};
    bool sent_final_heartbeat = false;
    std::atomic<bool> has_left{false};
  };

  void check();
  void bind_cores();
  void handshake();
  void watchdog(const std::stop_token& stop);
  void exchange_heartbeats();
  // These two need `mpi_mutex_`.
  void receive_heartbeats(Peer& peer);
  void send_heartbeat(Peer& peer);
  void mark_lost(const std::string& cause);
  /// Sends all peers a last beat, and waits for theirs, for `seconds` at most.
  void send_final_heartbeat(Heartbeat::Kind kind, const std::string& text, double seconds);
  [[noreturn]] void exit_with(const std::string& message);

  Mpi& mpi_;
  const double timeout_;
  std::unique_ptr<OwnLauncher> launcher_;
  Mpi::Place world_;
  Mpi::Place on_host_;
  int threads_ = 1;
  std::vector<Mpi::Request> requests_;

  std::timed_mutex mpi_mutex_;
  /// Rank 0 has all the others, and they have only it.
  std::vector<Peer> peers_;
  Heartbeat status_;
  bool has_open_transfers_ = false;

  enum class Phase { starting, running, finishing };
  std::atomic<Phase> phase_{Phase::starting};
  std::atomic<bool> expects_end_{false};
  std::once_flag is_signalled_;
  std::once_flag is_first_loss_;
  /// Fixed once `is_lost_` is set.
  std::string loss_;
  std::atomic<bool> is_lost_{false};
  std::atomic<bool> is_loss_known_{false};
  std::jthread watchdog_;
};

}  // namespace kbit
