#include "dist/host_group.h"

#include <algorithm>
#include <functional>

#include "dist/nccl_group.h"

namespace kbit {

template <class Outgoing, class Incoming>
void HostGroup::all_to_all(const Outgoing& outgoing, const Incoming& incoming) {
  sends_.clear();
  receives_.clear();
  // Each rank starts with its neighbour, so that no rank receives everything at once.
  for (int step = 1; step < size_; ++step) {
    const int other = (rank() + step) % size_;
    sends_.push_back({first_ + other, outgoing(other).data(), outgoing(other).size_bytes()});
    receives_.push_back({first_ + other, incoming(other).data(), incoming(other).size_bytes()});
  }
  transport_.exchange(sends_, receives_);
}

template <class Piece>
void HostGroup::reduce_scatter(const Piece& piece) {
  const std::span<float> own = piece(rank());
  received_.resize(std::max(received_.size(), own.size() * size_));
  const auto slot = [&](int r) { return std::span(received_).subspan(r * own.size(), own.size()); };
  all_to_all(piece, slot);
  const auto term = [&](int r) { return r == rank() ? own : slot(r); };
  for (int r = 1; r < size_; ++r) {
    const std::span<float> sum = r + 1 < size_ ? slot(0) : own;
    std::ranges::transform(r == 1 ? term(0) : slot(0), term(r), sum.begin(), std::plus());
  }
}

void HostGroup::all_reduce_sum(const Tensor& x) {
  const std::span values(x.data<float>(), x.rows() * x.cols());
  // A small all-reduce takes one round, in which every rank sums everything. A large one is a
  // reduce-scatter and an all-gather, which carry fewer bytes.
  constexpr size_t kFewValues = 1 << 13;
  if (size_ == 2 || values.size() * (size_ - 2) <= kFewValues)
    return reduce_scatter([&](int) { return values; });
  const auto piece = [&](size_t r) {
    const size_t first = values.size() * r / size_;
    return values.subspan(first, values.size() * (r + 1) / size_ - first);
  };
  reduce_scatter(piece);
  all_to_all([&](int) { return piece(rank()); }, piece);
}

void HostGroup::all_gather(const Tensor& parts) {
  const auto row = [&](int r) { return std::span(parts.data<float>(r), parts.cols()); };
  all_to_all([&](int) { return row(rank()); }, row);
}

std::shared_ptr<Group> make_group(Transport& transport, int size, Backend& backend) {
  if (size == 1) return std::make_shared<SingleRank>();
  const int rank = transport.rank() % size;
  const int first = transport.rank() - rank;
  auto* gpu = dynamic_cast<cuda::CudaBackend*>(&backend);
  if (gpu == nullptr) return std::make_shared<HostGroup>(transport, first, size);
  Message id = rank == 0 ? Message().put(cuda::make_communicator_id()) : transport.receive(first);
  if (rank == 0) transport.send(id, first + 1, first + size);
  return std::make_shared<NcclGroup>(*gpu, id.take<cuda::Communicator::Id>(), rank, size);
}

}  // namespace kbit
