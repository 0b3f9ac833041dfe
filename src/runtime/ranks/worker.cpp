#include "runtime/ranks/worker.h"

#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "dist/host_group.h"
#include "model/loading/loader.h"
#include "runtime/ranks/adapter_shards.h"
#include "runtime/ranks/commands.h"
#include "runtime/ranks/sampling.h"
#include "runtime/ranks/teachers.h"

namespace kbit::ranks {
namespace {

class Worker {
 public:
  Worker(Transport& transport, const LoadPlan& plan, Parameters parameters, Backend& backend)
      : transport_(transport),
        backend_(backend),
        is_first_in_replica_(plan.rank == 0),
        decoder_(plan.own_spec(), std::move(parameters),
                 make_group(transport, plan.ranks, backend)) {}

  /// Returns false once the model is unloaded.
  bool execute(Message command) {
    switch (command.take<Command>()) {
      case Command::forward:
        forward(command);
        return true;
      case Command::logits: {
        const std::vector<AdapterSegment> segments = take_segments(command);
        decoder_.logits(take_tensor(command, backend_), segments);
        return true;
      }
      case Command::token_losses: {
        const Adapter* adapter = shard_of(command.take<AdapterId>());
        const Tensor hidden = take_tensor(command, backend_);
        decoder_.token_losses(hidden, take_tensor(command, backend_), adapter);
        return true;
      }
      case Command::set_adapter:
        set_adapter(command);
        return true;
      case Command::drop_adapter:
        adapters_.erase(command.take<AdapterId>());
        return true;
      case Command::gather_adapter: {
        const Adapter& local = *adapters_.at(command.take<AdapterId>());
        Message reply = pack_for_gather(local, command.take<Gathered>());
        transport_.send(reply, 0);
        return true;
      }
      case Command::load_teacher: {
        teacher_ = load_drivers_teacher(command, backend_);
        Message loaded;
        transport_.send(loaded, 0);
        return true;
      }
      case Command::forward_micro_batch:
        forward_micro_batch(command);
        return true;
      case Command::backward_micro_batch:
        runner_->backward(take_gradients(command));
        return true;
      case Command::start_sampling: {
        const std::shared_ptr<Adapter>& adapter = adapters_.at(command.take<AdapterId>());
        sampler_.reset();
        sampler_ = start_sampling(command, backend_, decoder_, adapter);
        reply_for_replica({});
        return true;
      }
      case Command::continue_sampling:
        reply_for_replica(continue_sampling(*sampler_));
        return true;
      case Command::end_sampling:
        reply_for_replica(end_sampling(*std::exchange(sampler_, nullptr)));
        return true;
      case Command::unload:
        return false;
      default:
        fail_check("rank 0 unloads a model before all else", __FILE__, __LINE__);
    }
  }

 private:
  void reply_for_replica(Message reply) {
    if (is_first_in_replica_) transport_.send(reply, 0);
  }

  const Adapter* shard_of(AdapterId id) const {
    return id != nullptr ? adapters_.at(id).get() : nullptr;
  }

  std::vector<AdapterSegment> take_segments(Message& command) const {
    auto segments = command.take<std::vector<AdapterSegment>>();
    for (AdapterSegment& segment : segments) segment.adapter = shard_of(segment.adapter);
    return segments;
  }

  void forward(Message& command) {
    // The cache can be reused: the driver has one engine at a time, and a new engine reads no
    // block or slot before it has written it.
    const CacheFormat format{command.take<Compute>(), command.take<bool>()};
    const CacheSize size{command.take<std::vector<int>>(), command.take<int>()};
    if (!cache_ || format != cache_->format() || size != cache_->size()) {
      backend_.release_unused_memory();
      cache_.emplace(backend_, decoder_.spec(), format, size);
    }
    const std::vector<AdapterSegment> segments = take_segments(command);
    const std::vector<AdapterSegment> output_segments = take_segments(command);
    const auto next = [&] { return take_tensor(command, backend_); };
    const Batch batch{
        next(),         {next(), next(), next(), next()}, next(), next(), next(), segments,
        output_segments};
    decoder_.forward(batch, *cache_);
  }

  void set_adapter(Message& command) {
    std::shared_ptr<Adapter>& local = adapters_[command.take<AdapterId>()];
    if (!local) local = std::make_shared<Adapter>();
    take_shard(command, backend_, *local);
    decoder_.prepare(local);
  }

  void forward_micro_batch(Message& command) {
    // No engine outlasts a training pass, whose activations take the place of its KV cache.
    cache_.reset();
    auto settings = command.take<MicroBatchSettings>();
    settings.pass.adapter = shard_of(settings.pass.adapter);
    if (!runner_ || settings.limits != runner_->limits())
      runner_.emplace(backend_, decoder_, settings.compute, settings.limits);
    runner_->set_teacher(teacher_);
    const std::vector<std::vector<train::Example>> groups = take_rows(command);
    train::ReplicaWork work{.dropout_seed = settings.dropout_seed};
    for (const std::vector<train::Example>& group : groups) {
      train::RowGroup& rows = work.rows.emplace_back();
      for (const train::Example& example : group) rows.push_back(&example);
    }
    const std::vector<train::Outputs> outputs = runner_->forward({&work, 1}, settings.pass);
    if (!is_first_in_replica_) return;
    Message reply;
    put_outputs(reply, outputs);
    transport_.send(reply, 0);
  }

  Transport& transport_;
  Backend& backend_;
  const bool is_first_in_replica_;
  Decoder decoder_;
  std::map<AdapterId, std::shared_ptr<Adapter>> adapters_;
  std::optional<DecoderCache> cache_;
  std::unique_ptr<CompletionSampler> sampler_;
  std::shared_ptr<train::Teacher> teacher_;
  std::optional<train::MicroBatchRunner> runner_;
};

}  // namespace

void run_worker(Transport& transport, const LoadPlan& plan, Backend& backend) {
  Worker worker(transport, plan, load_parameters(plan, backend), backend);
  Message loaded;
  transport.send(loaded, 0);
  // Nothing reads a worker's results, so only this wait finishes a GPU's work and reports its
  // errors.
  while (worker.execute(transport.receive(0))) backend.wait();
}

}  // namespace kbit::ranks
