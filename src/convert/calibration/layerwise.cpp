#include "convert/calibration/layerwise.h"

#include <algorithm>
#include <utility>

#include "base/interrupt.h"
#include "model/loading/loader.h"
#include "model/loading/memory_plan.h"
#include "runtime/kl_divergence.h"

namespace kbit {
namespace {

constexpr int kMicroBatchWindows = 64;
constexpr std::int64_t kLogitRows = 64;

/// The maximum number of tokens in a micro-batch.
int micro_batch_tokens(const Windows& windows) {
  size_t most = 512;
  for (const auto& window : windows) most = std::max(most, window.size());
  return static_cast<int>(most);
}

int micro_batch_kv_blocks(const Windows& windows) {
  return micro_batch_tokens(windows) / kKvBlockTokens + kMicroBatchWindows;
}

bool follows_layers(const ModuleSpec& module) {
  return module.id.name == ModuleName::final_norm || module.id.name == ModuleName::head;
}

}  // namespace

LayerwiseRun::LayerwiseRun(const LoadPlan& plan, ModuleReader& reader, Backend& backend,
                           const Windows& windows)
    : plan_(plan),
      reader_(reader),
      backend_(backend),
      builder_(backend, micro_batch_tokens(windows), kMicroBatchWindows,
               micro_batch_kv_blocks(windows)),
      cache_(DecoderCache::for_whole_sequences(backend, plan.spec, plan.compute,
                                               micro_batch_kv_blocks(windows))) {
  const Parameters tables =
      load([](const ModuleSpec& m) { return m.kind == ModuleKind::embedding && m.id.layer < 0; });
  const InputEmbedding embed(plan.spec, tables);
  const std::int64_t most = micro_batch_tokens(windows);
  for (std::span rest(windows); !rest.empty();) {
    size_t count = 0;
    std::int64_t tokens = 0;
    while (count < std::min<size_t>(kMicroBatchWindows, rest.size()) &&
           tokens + std::ssize(rest[count]) <= most)
      tokens += std::ssize(rest[count++]);
    const MicroBatch& micro_batch = micro_batches_.emplace_back(MicroBatch{
        rest.first(count), backend.allocate(DType::float32, tokens, plan.spec.hidden_size),
        std::vector<Value>(plan.spec.side_values)});
    Tape off;
    backend.copy(embed(batch_of(micro_batch), {off}).data, micro_batch.states, Into::replace);
    rest = rest.subspan(count);
  }
}

std::uint64_t LayerwiseRun::bytes_for(const LoadPlan& plan, const Backend& backend,
                                      const Windows& windows, bool with_head) {
  std::map<int, std::uint64_t> by_layer;
  for (const ModulePlan& module : plan.modules) {
    if (module.spec.id.name == ModuleName::head && !with_head) continue;
    by_layer[module.spec.id.layer] += resident_bytes(plan, module, backend);
  }
  std::uint64_t weights = 0;
  for (const auto& [layer, bytes] : by_layer) weights = std::max(weights, bytes);
  std::uint64_t tokens = 0;
  for (const auto& window : windows) tokens += window.size();
  const DecoderSpec& spec = plan.spec;
  return weights + staging_bytes(plan) +
         tokens * (spec.hidden_size + spec.side_width()) * sizeof(float) +
         pass_bytes(spec, micro_batch_tokens(windows), with_head ? 2 * kLogitRows : 0) +
         micro_batch_kv_blocks(windows) *
             DecoderCache::whole_sequence_block_bytes(backend, spec, plan.compute);
}

template <class Predicate>
Parameters LayerwiseRun::load(const Predicate& is_wanted) const {
  Parameters parameters;
  for (const ModulePlan& module : plan_.modules) {
    if (is_wanted(module.spec)) load_module(plan_, module, reader_, backend_, parameters);
  }
  return parameters;
}

Batch LayerwiseRun::batch_of(const MicroBatch& micro_batch) {
  for (const std::vector<TokenId>& window : micro_batch.windows)
    builder_.add_whole(window, static_cast<int>(window.size()));
  return builder_.build();
}

void LayerwiseRun::run_layer(const InputObserver* observer, bool advances) {
  const DecoderSpec& spec = plan_.spec;
  Tape off;
  const Mode mode{.tape = off, .observer = observer};
  if (layer_ == std::ssize(spec.layers)) {
    const Parameters last =
        load([](const ModuleSpec& m) { return m.id.name == ModuleName::final_norm; });
    const Normalization norm(spec, last, {ModuleName::final_norm});
    for (const MicroBatch& micro_batch : micro_batches_)
      (*observer)({ModuleName::head}, head_input(spec, norm, {micro_batch.states}, mode).data);
    return;
  }
  const Parameters parameters = load([&](const ModuleSpec& m) { return m.id.layer == layer_; });
  SingleRank ranks;
  const Layer layer(spec, layer_, parameters, ranks);
  for (MicroBatch& micro_batch : micro_batches_) {
    check_interrupt();
    const Batch batch = batch_of(micro_batch);
    std::vector<Tensor> tables;
    tables.reserve(spec.ropes.size());
    for (const RopeSpec& rope : spec.ropes)
      tables.push_back(backend_.rope_table(batch.layout, make_rope(backend_, rope)));
    std::vector<Value> side_values = micro_batch.side_values;
    const Value y = layer.forward({micro_batch.states}, {batch, cache_, tables, side_values}, mode);
    if (!advances) continue;
    backend_.copy(y.data, micro_batch.states, Into::replace);
    micro_batch.side_values = std::move(side_values);
  }
  if (advances) ++layer_;
}

Comparison LayerwiseRun::compare(LayerwiseRun& other) {
  const DecoderSpec& spec = plan_.spec;
  for (LayerwiseRun* run : {this, &other}) {
    while (run->layer_ < std::ssize(spec.layers)) run->advance();
  }
  const Parameters own_head = load(follows_layers);
  const Parameters other_head = other.load(follows_layers);
  const auto logits = [&](const Parameters& head, const Tensor& states) {
    Tape off;
    const Normalization norm(spec, head, {ModuleName::final_norm});
    const Linear project(head, {ModuleName::head}, -1);
    return backend_.download<float>(
        project(head_input(spec, norm, {states}, {off}), {off}, {.softcap = spec.head.softcap})
            .data);
  };
  const size_t width = spec.vocab_size;
  KlDivergence divergence;
  for (size_t i = 0; i < micro_batches_.size(); ++i) {
    std::int64_t row = 0;
    for (const std::vector<TokenId>& window : micro_batches_[i].windows) {
      for (std::int64_t first = 0; first + 1 < std::ssize(window); first += kLogitRows) {
        check_interrupt();
        const std::int64_t count = std::min(kLogitRows, std::ssize(window) - 1 - first);
        const auto reference = logits(own_head, micro_batches_[i].states.slice(row + first, count));
        const auto candidate =
            logits(other_head, other.micro_batches_[i].states.slice(row + first, count));
        for (std::int64_t t = 0; t < count; ++t) {
          divergence.add(std::span(reference).subspan(t * width, width),
                         std::span(candidate).subspan(t * width, width), window[first + t + 1]);
        }
      }
      row += std::ssize(window);
    }
  }
  return divergence.result();
}

}  // namespace kbit
