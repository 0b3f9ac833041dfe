#pragma once

#include <memory>
#include <vector>

#include "dist/group.h"
#include "dist/transport.h"

namespace kbit {

/// Ranks that compute in host memory. Sums add the ranks in order, whatever the size of the tensor,
/// so a request's answer stays independent of its batch. MPI's own reductions do not promise that.
class HostGroup final : public Group {
 public:
  /// The `size` ranks of `transport` from `first` on, of which this is one.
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
  /// Sends each rank its `piece(r)` of the values, and makes this rank's own piece the sum.
  template <class Piece>
  void reduce_scatter(const Piece& piece);

  Transport& transport_;
  int first_;
  int size_;
  // Kept between calls, so that they allocate nothing.
  std::vector<Transfer> sends_;
  std::vector<Transfer> receives_;
  std::vector<float> received_;
};

/// The group that suits `backend`, of the `size` consecutive ranks that this one is among.
std::shared_ptr<Group> make_group(Transport& transport, int size, Backend& backend);

}  // namespace kbit
