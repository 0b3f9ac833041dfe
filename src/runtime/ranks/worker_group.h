// Starts the ranks of a run, opens a device on each, and loads the same model on all of them.
#pragma once

#include <exception>
#include <memory>

#include "formats/repository.h"
#include "kbit/model.h"
#include "model/loading/plan.h"
#include "nn/decoder.h"

namespace kbit {
class Cluster;
}

namespace kbit::ranks {

/// Returns the world size: tensor-parallel times data-parallel size. Throws if that is invalid.
int count_ranks(const LoadOptions& options, int data_parallel_size);
/// The memory budget of each of `ranks_on_host` ranks: at most `max_memory`, unless that is 0.
Choice<std::uint64_t> budget_of_rank(const Backend& backend, std::uint64_t max_memory,
                                     int ranks_on_host);

/// The driver's handle on the workers, for one model.
class WorkerGroup {
 public:
  /// Starts or joins the ranks, and has each open a device of the same kind as `backend`. `backend`
  /// is reopened with this rank's number of threads.
  WorkerGroup(const LoadOptions& options, int data_parallel_size,
              std::shared_ptr<Backend>& backend);

  /// The smallest memory budget of any rank.
  const Choice<std::uint64_t>& budget() const { return budget_; }
  /// Loads a shard on every rank. Throws unless all find the same model under the repository's
  /// name. `resizer` is the adapter that resized the vocabulary, and `head` the score head
  /// that the model was given. Either may be null.
  std::unique_ptr<Decoder> load(const Repository& repository, const Repository* resizer,
                                const ScoreHead* head, const Config& config, const LoadPlan& plan,
                                bool is_dummy, Backend& backend) const;

  /// A RankLost exception if a rank is lost, and otherwise null. Thread-safe.
  std::exception_ptr loss() const;
  /// See Cluster::expect_end.
  void expect_end() const;

 private:
  Cluster* cluster_;
  /// Keeps other models from using the ranks while this one lives.
  std::shared_ptr<void> claim_;
  Choice<std::uint64_t> budget_;
};

}  // namespace kbit::ranks
