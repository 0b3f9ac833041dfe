#include "runtime/ranks/driver.h"

#include <algorithm>
#include <utility>

#include "base/progress.h"
#include "base/random.h"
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

/// Returns each replica's micro-batches. Rows go longest first to the replica with the fewest
/// tokens.
std::vector<std::vector<train::MicroBatch>> divide_rows(
    std::span<const train::MicroBatch> micro_batches, int replicas,
    const train::MicroBatchLimits& limits) {
  if (replicas == 1) return {{micro_batches.begin(), micro_batches.end()}};
  train::MicroBatch rows;
  for (const train::MicroBatch& micro_batch : micro_batches)
    rows.insert(rows.end(), micro_batch.begin(), micro_batch.end());
  std::ranges::stable_sort(rows, std::greater(), [](const auto* row) { return row->ids.size(); });
  std::vector<train::MicroBatch> replica_rows(replicas);
  std::vector<size_t> tokens(replicas);
  for (const train::Example* row : rows) {
    const auto least = std::ranges::min_element(tokens);
    replica_rows[least - tokens.begin()].push_back(row);
    *least += row->ids.size();
  }
  std::vector<std::vector<train::MicroBatch>> divided(replicas);
  for (int i = 0; i < replicas; ++i) train::add_micro_batches(replica_rows[i], limits, divided[i]);
  return divided;
}

/// Data parallelism: divides the rows among the replicas, so that each has about as many tokens.
class DriverRunner final : public train::MicroBatchRunner {
 public:
  DriverRunner(Backend& backend, DriverDecoder& decoder, Compute compute,
               const train::MicroBatchLimits& limits, const Adapter* adapter)
      : MicroBatchRunner(backend, decoder, compute, limits, decoder.local(adapter)),
        driver_(decoder),
        settings_{compute, limits, adapter} {}

  train::Score accumulate_gradients(std::span<const train::MicroBatch> micro_batches, float weight,
                                    std::uint64_t seed) override {
    const train::Score score =
        run_all(micro_batches, {settings_.compute, settings_.limits, settings_.adapter,
                                /*is_training=*/true, weight, seed});
    driver_.gather(*settings_.adapter, Gathered::gradients);
    return score;
  }

  train::Score evaluate_all(std::span<const train::MicroBatch> micro_batches) override {
    return run_all(micro_batches, settings_);
  }

 private:
  train::Score run_all(std::span<const train::MicroBatch> micro_batches,
                       MicroBatchSettings settings) {
    Transport& transport = driver_.transport();
    const int width = driver_.ranks_in_replica();
    const int replicas = transport.size() / width;
    auto divided = divide_rows(micro_batches, replicas, settings.limits);
    const size_t rounds =
        std::ranges::max(divided, {}, [](const auto& own) { return own.size(); }).size();
    for (auto& own : divided) own.resize(rounds);

    std::optional<Progress> progress;
    if (!settings.is_training) progress.emplace("scoring", rounds, Progress::Unit::items);
    Random seeds(settings.dropout_seed);
    train::Score sum;
    for (size_t round = 0; round < rounds; ++round) {
      in_lockstep(transport, [&] {
        // The driver's own replica comes last, so that its dropout seed stays in the settings.
        for (int replica = replicas - 1; replica >= 0; --replica) {
          settings.dropout_seed = seeds.bits();
          Message command = Message().put(Command::run_micro_batch, settings);
          put_rows(command, divided[replica][round]);
          transport.send(command, std::max(1, replica * width), (replica + 1) * width);
        }
        const train::MicroBatch& rows = divided[0][round];
        sum += settings.is_training ? forward_backward(rows, settings.weight, settings.dropout_seed)
                                    : evaluate(rows);
        driver_.backend().wait();
        for (int replica = 1; replica < replicas; ++replica)
          sum += transport.receive(replica * width).take<train::Score>();
      });
      if (progress) progress->advance(1);
    }
    return sum;
  }

  DriverDecoder& driver_;
  const MicroBatchSettings settings_;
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
    Backend& backend, Decoder& decoder, Compute compute, const train::MicroBatchLimits& limits,
    const Adapter* adapter) {
  if (auto* driver = dynamic_cast<DriverDecoder*>(&decoder))
    return std::make_unique<DriverRunner>(backend, *driver, compute, limits, adapter);
  return std::make_unique<train::MicroBatchRunner>(backend, decoder, compute, limits, adapter);
}

}  // namespace kbit::ranks
