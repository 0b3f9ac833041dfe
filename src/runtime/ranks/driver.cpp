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
           (own.lora && own.lora->b.requires_grad());
  });
}

/// For each replica, its passes. The longest row goes first, to whichever has the fewest tokens.
std::vector<std::vector<train::PassRows>> divide_rows(std::span<const train::PassRows> passes,
                                                      int replicas,
                                                      const train::PassLimits& limits) {
  if (replicas == 1) return {{passes.begin(), passes.end()}};
  train::PassRows rows;
  for (const train::PassRows& pass : passes) rows.insert(rows.end(), pass.begin(), pass.end());
  std::ranges::stable_sort(rows, std::greater(), [](const auto* row) { return row->ids.size(); });
  std::vector<train::PassRows> shares(replicas);
  std::vector<size_t> tokens(replicas);
  for (const train::Example* row : rows) {
    const auto least = std::ranges::min_element(tokens);
    shares[least - tokens.begin()].push_back(row);
    *least += row->ids.size();
  }
  std::vector<std::vector<train::PassRows>> divided(replicas);
  for (int i = 0; i < replicas; ++i) train::add_passes(shares[i], limits, divided[i]);
  return divided;
}

}  // namespace

LeadingDecoder::LeadingDecoder(Transport& transport, const LoadPlan& plan, Parameters parameters,
                               Backend& backend)
    : Decoder(plan.own_spec(), std::move(parameters), make_group(transport, plan.ranks, backend)),
      transport_(transport),
      backend_(backend),
      whole_(plan.spec),
      ranks_(plan.ranks) {
  // Each says when it has loaded.
  for (int rank = 1; rank < transport.size(); ++rank) transport.receive(rank);
}

LeadingDecoder::~LeadingDecoder() {
  try {
    transport_.send(Message().put(Order::unload), 1, transport_.size());
  } catch (const RankLost&) {
    // They end with this process.
  }
}

void LeadingDecoder::deal(const Adapter& whole, const std::shared_ptr<Adapter>& share,
                          bool is_used) {
  drop_unused_adapters();
  for (int rank = 1; rank < transport_.size(); ++rank) {
    Message order = Message().put(Order::take_adapter, AdapterName{share.get()}, is_used);
    put_share(order, whole, shard_of(rank));
    transport_.send(order, rank);
  }
  Message own;
  put_share(own, whole, shard_of(0));
  if (&whole == share.get()) share->clear();
  take_share(own, backend_, *share);
  dealt_[share.get()] = share;
}

void LeadingDecoder::drop_unused_adapters() {
  std::erase_if(dealt_, [&](const auto& entry) {
    if (!entry.second.expired()) return false;
    transport_.send(Message().put(Order::drop_adapter, entry.first), 1, transport_.size());
    return true;
  });
}

void LeadingDecoder::use(std::shared_ptr<Adapter> adapter) {
  trained_ = adapter && is_trained(*adapter) ? adapter : nullptr;
  share_ = std::make_shared<Adapter>();
  in_step(transport_, [&] {
    const Adapter none;
    deal(adapter ? *adapter : none, share_, /*is_used=*/true);
    Decoder::use(share_);
  });
  if (!trained_) return;
  bool is_new_dora = false;
  for (auto& [id, own] : *trained_)
    is_new_dora |= own.lora && std::exchange(own.lora->needs_magnitude, false);
  if (is_new_dora) collect(Report::magnitudes);
}

void LeadingDecoder::prepare(const std::shared_ptr<Adapter>& adapter) {
  in_step(transport_, [&] {
    deal(*adapter, adapter, /*is_used=*/false);
    Decoder::prepare(adapter);
  });
}

void LeadingDecoder::refresh() {
  if (!trained_) return;
  in_step(transport_, [&] {
    deal(*trained_, share_, /*is_used=*/true);
    Decoder::refresh();
  });
}

void LeadingDecoder::collect(Report what) {
  KBIT_CHECK(trained_ != nullptr);
  in_step(transport_, [&] {
    transport_.send(Message().put(Order::report_adapter, AdapterName{share_.get()}, what), 1,
                    transport_.size());
    for (int rank = 0; rank < transport_.size(); ++rank) {
      apply_report(rank == 0 ? report_on(*share_, what) : transport_.receive(rank), what, *trained_,
                   shard_of(rank));
    }
  });
}

Tensor LeadingDecoder::forward(const Batch& batch, DecoderCache& cache) {
  return in_step(transport_, [&] {
    drop_unused_adapters();
    const CacheFormat format = cache.format();
    Message order =
        Message().put(Order::forward, CacheSettings{format.compute, format.is_int8, cache.blocks()},
                      std::vector(batch.adapters.begin(), batch.adapters.end()),
                      std::vector(batch.output_adapters.begin(), batch.output_adapters.end()));
    const BatchLayout& layout = batch.layout;
    for (const Tensor& tensor : {batch.ids, layout.positions, layout.sequences, layout.block_table,
                                 layout.lengths, batch.outputs})
      put_tensor(order, tensor);
    transport_.send(order, 1, ranks_);
    Tensor hidden = Decoder::forward(batch, cache);
    // The others take no order until the sums are done.
    backend_.wait();
    return hidden;
  });
}

Tensor LeadingDecoder::logits(const Tensor& hidden,
                              std::span<const AdapterSegment> adapters) const {
  return in_step(transport_, [&] {
    Message order = Message().put(Order::logits, std::vector(adapters.begin(), adapters.end()));
    put_tensor(order, hidden);
    transport_.send(order, 1, ranks_);
    return Decoder::logits(hidden, adapters);
  });
}

Tensor LeadingDecoder::token_losses(const Tensor& hidden, const Tensor& targets) const {
  return in_step(transport_, [&] {
    Message order = Message().put(Order::token_losses);
    put_tensor(order, hidden);
    put_tensor(order, targets);
    transport_.send(order, 1, ranks_);
    return Decoder::token_losses(hidden, targets);
  });
}

train::Score LeadingLearner::learn_all(std::span<const train::PassRows> passes, float weight,
                                       std::uint64_t seed) {
  const train::Score score =
      run_all(passes, {settings_.compute, settings_.limits, /*learns=*/true, weight, seed});
  leader_.collect(Report::gradients);
  return score;
}

train::Score LeadingLearner::score_all(std::span<const train::PassRows> passes) {
  return run_all(passes, settings_);
}

train::Score LeadingLearner::run_all(std::span<const train::PassRows> passes,
                                     PassSettings settings) {
  Transport& transport = leader_.transport();
  const int width = leader_.ranks_in_replica();
  const int replicas = transport.size() / width;
  auto divided = divide_rows(passes, replicas, settings.limits);
  const size_t rounds =
      std::ranges::max(divided, {}, [](const auto& own) { return own.size(); }).size();
  for (auto& own : divided) own.resize(rounds);

  std::optional<Progress> progress;
  if (!settings.learns) progress.emplace("scoring", rounds, Progress::Unit::items);
  Random seeds(settings.dropout_seed);
  train::Score sum;
  for (size_t round = 0; round < rounds; ++round) {
    in_step(transport, [&] {
      // This rank's own replica comes last, and leaves its seed in the settings.
      for (int replica = replicas - 1; replica >= 0; --replica) {
        settings.dropout_seed = seeds.bits();
        Message order = Message().put(Order::run_pass, settings);
        put_rows(order, divided[replica][round]);
        transport.send(order, std::max(1, replica * width), (replica + 1) * width);
      }
      const train::PassRows& rows = divided[0][round];
      sum += settings.learns ? learn(rows, settings.weight, settings.dropout_seed) : score(rows);
      leader_.backend().wait();
      for (int replica = 1; replica < replicas; ++replica)
        sum += transport.receive(replica * width).take<train::Score>();
    });
    if (progress) progress->advance(1);
  }
  return sum;
}

std::unique_ptr<train::Learner> make_learner(Backend& backend, Decoder& decoder, Compute compute,
                                             const train::PassLimits& limits) {
  if (auto* leader = dynamic_cast<LeadingDecoder*>(&decoder))
    return std::make_unique<LeadingLearner>(backend, *leader, compute, limits);
  return std::make_unique<train::Learner>(backend, decoder, compute, limits);
}

}  // namespace kbit::ranks
