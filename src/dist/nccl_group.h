#pragma once

#include <memory>

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/modules.h"
#include "dist/group.h"

namespace kbit {

/// NCCL collectives for ranks with one GPU each. They run on the GPU's stream.
class NcclGroup final : public Group {
 public:
  /// `id` is from cuda::make_communicator_id. Returns once all ranks have joined.
  NcclGroup(cuda::CudaBackend& gpu, const cuda::Communicator::Id& id, int rank, int size)
      : stream_(gpu.stream()),
        ranks_(cuda::join_ranks(stream_.device(), id, rank, size)),
        rank_(rank),
        size_(size) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  void all_reduce_sum(const Tensor& x) override {
    stream_.all_reduce_sum(*ranks_, x.data<float>(), x.rows() * x.cols());
  }

 private:
  cuda::Stream& stream_;
  std::unique_ptr<cuda::Communicator> ranks_;
  int rank_;
  int size_;
};

}  // namespace kbit
