// The driver's (rank 0's) decoder and micro-batch runner, which broadcast each call to the workers.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "base/interrupt.h"
#include "dist/transport.h"
#include "model/loading/plan.h"
#include "nn/decoder.h"
#include "runtime/ranks/adapter_shards.h"
#include "runtime/ranks/commands.h"

namespace kbit::ranks {

/// Runs `work`, in which the workers take part. Interrupts are deferred until it ends, since any
/// exception leaves the ranks out of lockstep.
template <class Work>
auto in_lockstep(Transport& transport, const Work& work) {
  check_interrupt();
  const InterruptHold hold;
  try {
    return work();
  } catch (...) {
    transport.abandon();
    throw;
  }
}

class DriverDecoder final : public Decoder {
 public:
  /// The other ranks must be in `run_worker`, which returns when this is destroyed.
  DriverDecoder(Transport& transport, const LoadPlan& plan, Parameters parameters,
                Backend& backend);
  ~DriverDecoder() override;

  /// Takes an unsharded adapter. A trainable one stays whole, beside this rank's shard.
  void prepare(const std::shared_ptr<Adapter>& adapter) override;
  Tensor forward(const Batch& batch, DecoderCache& cache) override;
  Tensor logits(const Tensor& hidden, std::span<const AdapterSegment> adapters = {}) const override;
  Tensor token_losses(const Tensor& hidden, const Tensor& targets,
                      const Adapter* adapter) const override;

  /// Gathers the gradients or magnitudes of all ranks into the unsharded trainable adapter.
  void gather(const Adapter& whole, Gathered what);
  /// This rank's shard of a prepared adapter, or null for null.
  const Adapter* local(const Adapter* adapter) const;
  Transport& transport() const { return transport_; }
  Backend& backend() const { return backend_; }
  int ranks_in_replica() const { return ranks_; }

 private:
  Shard shard_of(int rank) const { return {whole_, rank % ranks_, ranks_}; }
  std::vector<AdapterSegment> local(std::span<const AdapterSegment> segments) const;
  void drop_unused_adapters();

  Transport& transport_;
  Backend& backend_;
  const DecoderSpec whole_;
  const int ranks_;
  struct Scattered {
    std::weak_ptr<Adapter> adapter;
    /// Null for a frozen adapter, which has been replaced by its shard.
    std::shared_ptr<Adapter> shard;
  };
  std::map<AdapterId, Scattered> scattered_;
};

/// For a DriverDecoder, returns a runner with all of its replicas. For any other
/// decoder, returns a plain one.
std::unique_ptr<train::MicroBatchRunner> make_micro_batch_runner(
    Backend& backend, Decoder& decoder, Compute compute, const train::MicroBatchLimits& limits);

}  // namespace kbit::ranks
