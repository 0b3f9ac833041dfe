#pragma once

#include <memory>
#include <vector>

#include "dist/group.h"
#include "dist/transport.h"

namespace kbit {

/// Collectives on host memory. All-reduce adds the ranks in rank order for every tensor size, which
/// keeps results batch-invariant. MPI's own reductions do not promise that.
class HostGroup final : public Group {
 public:
  /// The group is ranks [first, first + size) of `transport`, and includes this process.
  HostGroup(Transport& transport, int first, int size)
      : transport_(transport), first_(first), size_(size) {}

  int rank() const override { return transport_.rank() - first_; }
  int size() const override { return size_; }
  void all_reduce_sum(const Tensor& x) override;
  void all_gather(const Tensor& parts) override;

 private:
  /// Sends `outgoing(r)` to each other rank r, and fills `incoming(r)` from it.
  template <class Outgoing, class Incoming>
  void all_to_all(const Outgoing& outgoing, const Incoming& incoming);
  /// Sends `piece(r)` to each rank r, and replaces this rank's own piece by its sum over all ranks.
  template <class Piece>
  void reduce_scatter(const Piece& piece);

  Transport& transport_;
  int first_;
  int size_;
  // These buffers persist, so that a collective allocates nothing.
  std::vector<Transfer> sends_;
  std::vector<Transfer> receives_;
  std::vector<float> received_;
};

/// The tensor-parallel group of `size` consecutive ranks that includes this one: NCCL on a GPU, and
/// otherwise a HostGroup.
std::shared_ptr<Group> make_group(Transport& transport, int size, Backend& backend);

}  // namespace kbit
