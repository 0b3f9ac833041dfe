#include "runtime/ranks/worker.h"

#include <map>
#include <optional>

#include "dist/host_group.h"
#include "model/loading/loader.h"
#include "runtime/ranks/adapter_shards.h"
#include "runtime/ranks/commands.h"

namespace kbit::ranks {
namespace {

class Follower {
 public:
  Follower(Transport& transport, const LoadPlan& plan, Parameters parameters, Backend& backend)
      : transport_(transport),
        backend_(backend),
        speaks_for_replica_(plan.rank == 0),
        decoder_(plan.own_spec(), std::move(parameters),
                 make_group(transport, plan.ranks, backend)) {}

  /// False once the model is unloaded.
  bool obey(Message order) {
    switch (order.take<Order>()) {
      case Order::forward:
        forward(order);
        return true;
      case Order::logits: {
        const std::vector<AdapterSegment> runs = take_runs(order);
        decoder_.logits(take_tensor(order, backend_), runs);
        return true;
      }
      case Order::token_losses: {
        const Tensor hidden = take_tensor(order, backend_);
        decoder_.token_losses(hidden, take_tensor(order, backend_));
        return true;
      }
      case Order::take_adapter:
        take_adapter(order);
        return true;
      case Order::drop_adapter:
        adapters_.erase(order.take<AdapterName>());
        return true;
      case Order::report_adapter: {
        const Adapter& share = *adapters_.at(order.take<AdapterName>());
        Message report = report_on(share, order.take<Report>());
        transport_.send(report, 0);
        return true;
      }
      case Order::run_pass:
        run_pass(order);
        return true;
      case Order::unload:
        return false;
      default:
        fail_check("rank 0 unloads a model before all else", __FILE__, __LINE__);
    }
  }

 private:
  std::vector<AdapterSegment> take_runs(Message& order) const {
    auto runs = order.take<std::vector<AdapterSegment>>();
    for (AdapterSegment& run : runs) {
      if (run.adapter != nullptr) run.adapter = adapters_.at(run.adapter).get();
    }
    return runs;
  }

  void forward(Message& order) {
    // Rank 0 has one engine at a time, and a new one reads no block before it has written it.
    if (const auto wanted = order.take<CacheSettings>(); !cache_ || wanted != cache_settings_) {
      cache_settings_ = wanted;
      cache_.emplace(backend_, decoder_.spec(), CacheFormat(wanted.compute, wanted.is_int8),
                     wanted.kv_blocks);
    }
    const std::vector<AdapterSegment> runs = take_runs(order);
    const std::vector<AdapterSegment> output_runs = take_runs(order);
    const auto next = [&] { return take_tensor(order, backend_); };
    const Batch batch{next(), {next(), next(), next(), next()}, next(), runs, output_runs};
    decoder_.forward(batch, *cache_);
  }

  void take_adapter(Message& order) {
    std::shared_ptr<Adapter>& share = adapters_[order.take<AdapterName>()];
    if (!share) share = std::make_shared<Adapter>();
    const bool is_used = order.take<bool>();
    take_share(order, backend_, *share);
    is_used ? decoder_.use(share) : decoder_.prepare(share);
  }

  void run_pass(Message& order) {
    const auto settings = order.take<PassSettings>();
    if (!learner_ || settings.limits != limits_) {
      limits_ = settings.limits;
      learner_.emplace(backend_, decoder_, settings.compute, limits_);
    }
    const std::vector<train::Example> examples = take_rows(order);
    train::PassRows rows;
    for (const train::Example& example : examples) rows.push_back(&example);
    const train::Score score = settings.learns
                                   ? learner_->learn(rows, settings.weight, settings.dropout_seed)
                                   : learner_->score(rows);
    if (speaks_for_replica_) transport_.send(Message().put(score), 0);
  }

  Transport& transport_;
  Backend& backend_;
  const bool speaks_for_replica_;
  Decoder decoder_;
  std::map<AdapterName, std::shared_ptr<Adapter>> adapters_;
  CacheSettings cache_settings_{};
  std::optional<DecoderCache> cache_;
  train::PassLimits limits_;
  std::optional<train::Learner> learner_;
};

}  // namespace

void follow_decoder(Transport& transport, const LoadPlan& plan, Backend& backend) {
  Follower follower(transport, plan, load_parameters(plan, backend), backend);
  Message loaded;
  transport.send(loaded, 0);
  // Nothing reads its results, so only this wait ends a GPU's work, and reports its failures.
  while (follower.obey(transport.receive(0))) backend.wait();
}

}  // namespace kbit::ranks
