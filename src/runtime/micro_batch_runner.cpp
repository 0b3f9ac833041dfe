#include "runtime/micro_batch_runner.h"

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "base/progress.h"
#include "base/random.h"

namespace kbit::train {
namespace {

int kv_blocks_for(const MicroBatchLimits& limits) {
  return limits.tokens / kKvBlockTokens + limits.rows;
}

/// Completes the blocks' cost of a layer with what the adapter and the residual stream add.
BlockCost training_cost(const DecoderSpec& spec, const LayerSpec& layer,
                        const AdapterShape& adapter) {
  BlockCost cost = layer.cost(spec);
  cost.backward_peak += 3L * spec.hidden_size;
  if (adapter.is_unfused) {
    // Each matrix saves its own copy of its input, and their outputs are concatenated by copying.
    cost.saved += cost.unfused_inputs;
    cost.backward_peak += cost.projection_outputs;
  }
  if (adapter.has_dora) {
    // The gradient of a magnitude needs the output from before it was rescaled.
    cost.saved += cost.projection_outputs;
    cost.backward_peak += adapter.has_dropout ? cost.projection_outputs : 0;
  }
  // Temporaries between saved tensors fragment the memory, by up to 16% in measurements.
  if (adapter.is_unfused) cost.saved += cost.saved / 4;
  return cost;
}

}  // namespace

void add_micro_batches(std::span<const Example* const> rows, const MicroBatchLimits& limits,
                       std::vector<MicroBatch>& micro_batches) {
  const auto length_of = [](const Example* row) { return std::ssize(row->ids); };
  for (MicroBatch& micro_batch :
       group_in_order<const Example*>(rows, length_of, limits.tokens, limits.rows))
    micro_batches.push_back(std::move(micro_batch));
}

std::uint64_t micro_batch_bytes(const DecoderSpec& spec, const Backend& backend, Compute compute,
                                const MicroBatchLimits& limits, const AdapterShape& adapter,
                                bool has_float_head) {
  const std::int64_t saved_value_bytes = compute == Compute::float32 ? 4 : 2;
  // Bytes per token: what all layers save for the backward pass, and the peak of any one layer.
  // Each side value and its gradient stay in float32.
  std::int64_t saved = 8 * spec.side_width();
  std::int64_t transient = 0;
  for (int i = 0; i < std::ssize(spec.layers); ++i) {
    const BlockCost cost = training_cost(spec, spec.layers[i], adapter);
    const std::int64_t layer_saved =
        saved_value_bytes * cost.saved + 4 * cost.projections * adapter.rank;
    const bool is_checkpointed = i < limits.checkpointed_layers;
    saved += is_checkpointed ? 4L * spec.hidden_size : layer_saved;
    const std::int64_t peak =
        cost.backward_peak + (backend.capabilities().host_memory ? 0 : cost.gpu_workspace);
    transient = std::max(transient, 4 * peak + (is_checkpointed ? layer_saved : 0));
  }
  // The LM head needs its logits, their gradient as a matmul operand, and a panel for each thread.
  const std::int64_t logits =
      std::min<std::int64_t>(limits.tokens, Decoder::loss_chunk_rows(spec, backend));
  const std::int64_t gathering = spec.head.vocab_shards.empty() ? 0 : 6;
  const std::int64_t rescaling =
      adapter.adapts_head && adapter.has_dora ? (adapter.has_dropout ? 24 : 12) : 0;
  const bool multiplies_floats =
      compute != Compute::fast ||
      ((has_float_head || adapter.replaces_head) && backend.capabilities().host_memory);
  const std::int64_t operand_bytes = multiplies_floats ? 4 : 2;
  const std::int64_t panels = backend.capabilities().host_memory ? backend.info().threads : 0;
  const std::int64_t head =
      spec.vocab_size *
      (logits * (4 + operand_bytes + gathering + rescaling + (spec.head.softcap != 0 ? 12 : 0)) +
       operand_bytes * 128 * panels);
  // Logits do not fit into the gaps that layers leave. Only the estimate for an integer head has
  // enough slack to overlap the two.
  const std::int64_t working = multiplies_floats && backend.capabilities().host_memory
                                   ? limits.tokens * transient + head
                                   : std::max(limits.tokens * transient, head);
  return limits.tokens * saved + working +
         kv_blocks_for(limits) * DecoderCache::whole_sequence_block_bytes(backend, spec, compute);
}

MicroBatchRunner::MicroBatchRunner(Backend& backend, Decoder& decoder, Compute compute,
                                   const MicroBatchLimits& limits, const Adapter* adapter)
    : backend_(backend),
      decoder_(decoder),
      adapter_(adapter),
      compute_(compute),
      limits_(limits),
      cache_(DecoderCache::for_whole_sequences(backend, decoder.spec(), compute,
                                               kv_blocks_for(limits))),
      builder_(backend, limits.tokens, limits.rows,
               static_cast<int>(divide_up(kv_blocks_for(limits), limits.rows))) {}

Score MicroBatchRunner::forward_backward(std::span<const Example* const> rows, float weight,
                                         std::uint64_t dropout_seed) {
  Tape tape(compute_);
  return run(rows, {tape, dropout_seed, limits_.checkpointed_layers, weight});
}

Score MicroBatchRunner::evaluate(std::span<const Example* const> rows) {
  Tape off;
  return run(rows, {off});
}

Score MicroBatchRunner::accumulate_gradients(std::span<const MicroBatch> micro_batches,
                                             float weight, std::uint64_t seed) {
  Random seeds(seed);
  Score sum;
  for (const MicroBatch& micro_batch : micro_batches)
    sum += forward_backward(micro_batch, weight, seeds.bits());
  return sum;
}

Score MicroBatchRunner::evaluate_all(std::span<const MicroBatch> micro_batches) {
  Progress progress("scoring", micro_batches.size(), Progress::Unit::items);
  Score sum;
  for (const MicroBatch& micro_batch : micro_batches) {
    sum += evaluate(micro_batch);
    progress.advance(1);
  }
  return sum;
}

Score MicroBatchRunner::run(std::span<const Example* const> rows, const Training& training) {
  std::vector<TokenId> targets;
  for (const Example* row : rows) {
    if (row->trained_tokens() == 0) continue;
    // The last target and the tokens after it are inputs to no loss, so they are left out.
    int length = static_cast<int>(row->ids.size()) - 1;
    while (!row->trained[length]) --length;
    builder_.add_whole(row->ids, length);
    for (int position = 0; position < length; ++position) {
      if (!row->trained[position + 1]) continue;
      builder_.add_output(position);
      targets.push_back(row->ids[position + 1]);
    }
  }
  if (targets.empty()) return {};

  Batch batch = builder_.build();
  const AdapterSegment tokens{adapter_, 0, batch.ids.rows()};
  const AdapterSegment outputs{adapter_, 0, batch.outputs.rows()};
  batch.adapters = {&tokens, 1};
  batch.output_adapters = {&outputs, 1};
  const Value hidden = decoder_.forward(batch, cache_, training);
  const std::vector<TokenScore> scores = backend_.download<TokenScore>(
      decoder_.token_losses(hidden, backend_.upload(targets), adapter_, training));
  training.tape.backward();
  Score sum;
  for (const auto [loss, hit] : scores) sum += {loss, hit};
  return sum;
}

}  // namespace kbit::train
