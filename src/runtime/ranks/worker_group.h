// Getting the processes of a run onto their devices, and the same model into all of them.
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

/// Throws unless it is a number of ranks that kbit could start.
int count_ranks(const LoadOptions& options, int data_parallel_size);
/// What each of `ranks_on_host` may spend, at most `max_memory` unless that is 0.
Choice<std::uint64_t> budget_of_rank(const Backend& backend, std::uint64_t max_memory,
                                     int ranks_on_host);

/// Rank 0's hold on the others, for one model.
class WorkerGroup {
 public:
  /// Starts or joins the ranks, and has each open a device of the kind of `backend`, which is
  /// opened again with this rank's share of the threads.
  WorkerGroup(const LoadOptions& options, int data_parallel_size,
              std::shared_ptr<Backend>& backend);

  /// The smallest of any rank.
  const Choice<std::uint64_t>& budget() const { return budget_; }
  /// Throws unless all ranks find the same model under the repository's name. `resizer` is the
  /// adapter that has resized its vocabulary, or null.
  std::unique_ptr<Decoder> load(const Repository& repository, const Repository* resizer,
                                const Config& config, const LoadPlan& plan, bool is_dummy,
                                Backend& backend) const;

  /// RankLost, if one is. Any thread may ask.
  std::exception_ptr loss() const;
  /// See Cluster::expect_end.
  void expect_end() const;

 private:
  Cluster* cluster_;
  /// Held for as long as the ranks are taken.
  std::shared_ptr<void> claim_;
  Choice<std::uint64_t> budget_;
};

}  // namespace kbit::ranks
