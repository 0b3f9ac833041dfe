#include "runtime/ranks/driver.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "dist/host_group.h"
#include "kbit/ranks.h"

namespace kbit::ranks {
namespace {

bool is_trained(const Adapter& adapter) {
  return std::ranges::any_of(adapter, [](const auto& entry) {
    const ModuleAdapter& own = entry.second;
    return own.weight.requires_grad() || own.bias.requires_grad() ||
           own.token_rows.requires_grad() || (own.lora && own.lora->b.requires_grad());
  });
}

/// Has every replica run its micro-batch of a round.
class DriverRunner final : public train::MicroBatchRunner {
 public:
  DriverRunner(Backend& backend, DriverDecoder& decoder, Compute compute,
               const train::MicroBatchLimits& limits)
      : MicroBatchRunner(backend, decoder, compute, limits),
        driver_(decoder),
        transport_(decoder.transport()),
        settings_{compute, limits} {}

  int replicas() const override { return transport_.size() / driver_.ranks_in_replica(); }

  std::vector<train::Outputs> forward(std::span<const train::ReplicaWork> round,
                                      const train::PassSettings& settings) override {
    KBIT_CHECK(std::ssize(round) == replicas());
    return in_lockstep(transport_, [&] {
      settings_.pass = settings;
      for (int replica = replicas() - 1; replica >= 0; --replica) {
        settings_.dropout_seed = round[replica].dropout_seed;
        Message command = Message().put(Command::forward_micro_batch, settings_);
        put_rows(command, round[replica].rows);
        send(command, replica);
      }
      train::PassSettings own = settings;
      own.adapter = driver_.local(settings.adapter);
      std::vector<train::Outputs> outputs = MicroBatchRunner::forward(round.first(1), own);
      driver_.backend().wait();
      sequences_ = {outputs.size()};
      for (int replica = 1; replica < replicas(); ++replica) {
        Message reply = transport_.receive(replica * driver_.ranks_in_replica());
        std::vector<train::Outputs> theirs = take_outputs(reply);
        sequences_.push_back(theirs.size());
        std::ranges::move(theirs, std::back_inserter(outputs));
      }
      return outputs;
    });
  }

  void backward(std::span<const train::OutputGradient> gradients) override {
    in_lockstep(transport_, [&] {
      size_t first = 0;
      for (int replica = 0; replica < replicas(); first += sequences_[replica++]) {
        Message command = Message().put(Command::backward_micro_batch);
        put_gradients(command, gradients.subspan(first, sequences_[replica]));
        send(command, replica);
      }
      MicroBatchRunner::backward(gradients.first(sequences_[0]));
      driver_.backend().wait();
    });
  }

  void gather_gradients(const Adapter& adapter) override {
    driver_.gather(adapter, Gathered::gradients);
  }

 private:
  /// Sends `command` to the workers of one replica.
  void send(Message& command, int replica) {
    const int width = driver_.ranks_in_replica();
    transport_.send(command, std::max(1, replica * width), (replica + 1) * width);
  }

  DriverDecoder& driver_;
  Transport& transport_;
  MicroBatchSettings settings_;
  /// The number of sequences that each replica had in the last round.
  std::vector<size_t> sequences_;
};

}  // namespace

DriverDecoder::DriverDecoder(Transport& transport, const LoadPlan& plan, Parameters parameters,
                             Backend& backend)
    : Decoder(plan.own_spec(), std::move(parameters), make_group(transport, plan.ranks, backend)),
      transport_(transport),
      backend_(backend),
      whole_(plan.spec),
      ranks_(plan.ranks) {
  // Each worker replies once it has loaded its shard.
  for (int rank = 1; rank < transport.size(); ++rank) transport.receive(rank);
}

DriverDecoder::~DriverDecoder() {
  try {
    transport_.send(Message().put(Command::unload), 1, transport_.size());
  } catch (const RankLost&) {
    // The workers end with this process.
  }
}

void DriverDecoder::drop_unused_adapters() {
  std::erase_if(scattered_, [&](const auto& entry) {
    if (!entry.second.adapter.expired()) return false;
    transport_.send(Message().put(Command::drop_adapter, entry.first), 1, transport_.size());
    return true;
  });
}

void DriverDecoder::prepare(const std::shared_ptr<Adapter>& adapter) {
  in_lockstep(transport_, [&] {
    drop_unused_adapters();
    Scattered& entry = scattered_[adapter.get()];
    entry.adapter = adapter;
    if (!entry.shard && is_trained(*adapter)) entry.shard = std::make_shared<Adapter>();
    for (int rank = 1; rank < transport_.size(); ++rank) {
      Message command = Message().put(Command::set_adapter, AdapterId{adapter.get()});
      put_shard(command, *adapter, shard_of(rank));
      transport_.send(command, rank);
    }
    Message own;
    put_shard(own, *adapter, shard_of(0));
    if (!entry.shard) adapter->clear();
    const std::shared_ptr<Adapter>& shard = entry.shard ? entry.shard : adapter;
    take_shard(own, backend_, *shard);
    Decoder::prepare(shard);
  });
  bool is_new_dora = false;
  for (auto& [id, module] : *adapter)
    is_new_dora |= module.lora && std::exchange(module.lora->needs_magnitude, false);
  if (is_new_dora) gather(*adapter, Gathered::magnitudes);
}

const Adapter* DriverDecoder::local(const Adapter* adapter) const {
  const Adapter* shard = adapter != nullptr ? scattered_.at(adapter).shard.get() : nullptr;
  return shard != nullptr ? shard : adapter;
}

std::vector<AdapterSegment> DriverDecoder::local(std::span<const AdapterSegment> segments) const {
  std::vector own(segments.begin(), segments.end());
  for (AdapterSegment& segment : own) segment.adapter = local(segment.adapter);
  return own;
}

void DriverDecoder::gather(const Adapter& whole, Gathered what) {
  in_lockstep(transport_, [&] {
    transport_.send(Message().put(Command::gather_adapter, AdapterId{&whole}, what), 1,
                    transport_.size());
    for (int rank = 0; rank < transport_.size(); ++rank) {
      apply_gathered(rank == 0 ? pack_for_gather(*local(&whole), what) : transport_.receive(rank),
                     what, whole, shard_of(rank));
    }
  });
}

Tensor DriverDecoder::forward(const Batch& batch, DecoderCache& cache) {
  return in_lockstep(transport_, [&] {
    KBIT_CHECK(batch.unshared.empty());
    drop_unused_adapters();
    const CacheFormat format = cache.format();
    Message command = Message().put(
        Command::forward, format.compute, format.is_int8, cache.size().kv_blocks,
        cache.size().state_slots, std::vector(batch.adapters.begin(), batch.adapters.end()),
        std::vector(batch.output_adapters.begin(), batch.output_adapters.end()));
    const BatchLayout& layout = batch.layout;
    for (const Tensor& tensor :
         {batch.ids, layout.positions, layout.sequences, layout.block_table, layout.lengths,
          batch.outputs, batch.state_sequences, batch.state_saves})
      put_tensor(command, tensor);
    transport_.send(command, 1, ranks_);
    const std::vector<AdapterSegment> adapters = local(batch.adapters);
    const std::vector<AdapterSegment> output_adapters = local(batch.output_adapters);
    Batch own = batch;
    own.adapters = adapters;
    own.output_adapters = output_adapters;
    Tensor hidden = Decoder::forward(own, cache);
    // Workers receive no command until their all-reduces have finished.
    backend_.wait();
    return hidden;
  });
}

Tensor DriverDecoder::logits(const Tensor& hidden, std::span<const AdapterSegment> adapters) const {
  return in_lockstep(transport_, [&] {
    Message command = Message().put(Command::logits, std::vector(adapters.begin(), adapters.end()));
    put_tensor(command, hidden);
    transport_.send(command, 1, ranks_);
    return Decoder::logits(hidden, local(adapters));
  });
}

Tensor DriverDecoder::token_losses(const Tensor& hidden, const Tensor& targets,
                                   const Adapter* adapter) const {
  return in_lockstep(transport_, [&] {
    Message command = Message().put(Command::token_losses, adapter);
    put_tensor(command, hidden);
    put_tensor(command, targets);
    transport_.send(command, 1, ranks_);
    return Decoder::token_losses(hidden, targets, local(adapter));
  });
}

std::unique_ptr<train::MicroBatchRunner> make_micro_batch_runner(
    Backend& backend, Decoder& decoder, Compute compute, const train::MicroBatchLimits& limits) {
  if (auto* driver = dynamic_cast<DriverDecoder*>(&decoder))
    return std::make_unique<DriverRunner>(backend, *driver, compute, limits);
  return std::make_unique<train::MicroBatchRunner>(backend, decoder, compute, limits);
}

}  // namespace kbit::ranks
