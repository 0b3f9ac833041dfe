#include "runtime/micro_batch_runner.h"

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "nn/shared_prefix.h"

namespace kbit::train {
namespace {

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

/// Hands the rows of a head's results to the sequences, which have `counts` of them.
std::vector<Outputs> outputs_of(std::span<const std::int64_t> counts, const Tensor& values,
                                const Tensor& scores) {
  std::vector<Outputs> all(counts.size());
  if (!values) return all;
  const std::vector<float> host_values = values.backend().download<float>(values);
  const std::vector<float> host_scores =
      scores ? values.backend().download<float>(scores) : std::vector<float>();
  std::int64_t row = 0;
  for (size_t i = 0; i < counts.size(); row += counts[i++]) {
    const auto first = host_values.begin() + row * values.cols();
    all[i].values.assign(first, first + counts[i] * values.cols());
    for (std::int64_t own = row; scores && own < row + counts[i]; ++own) {
      const float* score = &host_scores[own * scores.cols()];
      all[i].statistics.push_back(scores.cols() > 2 ? TokenStatistics{score[1], score[2], score[3]}
                                                    : TokenStatistics{score[1]});
    }
  }
  return all;
}

}  // namespace

std::uint64_t micro_batch_bytes(const DecoderSpec& spec, const Backend& backend, Compute compute,
                                const MicroBatchLimits& limits, const RowShape& rows,
                                const AdapterShape& adapter, bool has_float_head) {
  const std::int64_t saved_value_bytes = compute == Compute::float32 ? 4 : 2;
  // Bytes per token: what all layers save for the backward pass, and the peak of any one layer.
  // Each side value and its gradient stay in float32.
  std::int64_t saved = 8 * spec.side_width();
  std::int64_t transient = 0;
  std::int64_t per_thread = 0;
  for (int i = 0; i < std::ssize(spec.layers); ++i) {
    const BlockCost cost = training_cost(spec, spec.layers[i], adapter);
    const std::int64_t layer_saved =
        saved_value_bytes * cost.saved + 4 * cost.projections * adapter.rank;
    const bool is_checkpointed = i < limits.checkpointed_layers;
    const std::int64_t input = 4L * spec.hidden_size;
    saved += is_checkpointed ? (limits.offloads_activations ? 0 : input) : layer_saved;
    const std::int64_t peak = cost.backward_peak +
                              (backend.capabilities().host_memory ? 0 : cost.gpu_workspace) +
                              (rows.shares_prompts ? cost.shared_prefix_workspace : 0);
    per_thread = std::max(per_thread, 4 * cost.thread_workspace * rows.longest);
    transient = std::max(transient, 4 * peak + (is_checkpointed ? layer_saved : 0) +
                                        (limits.offloads_activations ? input : 0));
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
  const std::int64_t threads = backend.capabilities().host_memory ? backend.info().threads : 0;
  const std::int64_t head =
      spec.head_outputs() *
      (logits * (4 + operand_bytes + gathering + rescaling + (spec.head.softcap != 0 ? 12 : 0)) +
       operand_bytes * 128 * threads);
  // Logits do not fit into the gaps that layers leave. Only the estimate for an integer head has
  // enough slack to overlap the two.
  const std::int64_t layer = limits.tokens * transient + threads * per_thread;
  const std::int64_t working = multiplies_floats && backend.capabilities().host_memory
                                   ? layer + head
                                   : std::max(layer, head);
  return limits.tokens * saved + working +
         limits.kv_blocks() * DecoderCache::whole_sequence_block_bytes(backend, spec, compute);
}

/// The tape's steps refer to these members, so the object stays in place.
struct MicroBatchRunner::Pending {
  Batch batch;
  AdapterSegment tokens{};
  AdapterSegment outputs{};
  Tape tape;
  Value values;
};

MicroBatchRunner::MicroBatchRunner(Backend& backend, Decoder& decoder, Compute compute,
                                   const MicroBatchLimits& limits)
    : backend_(backend),
      decoder_(decoder),
      compute_(compute),
      limits_(limits),
      cache_(
          DecoderCache::for_whole_sequences(backend, decoder.spec(), compute, limits.kv_blocks())),
      builder_(backend, limits.tokens, limits.rows,
               static_cast<int>(divide_up(limits.kv_blocks(), limits.rows))) {}

MicroBatchRunner::~MicroBatchRunner() = default;

int MicroBatchRunner::shared_tokens(const Example& row, const Example& first) const {
  if (&row == &first) return 0;
  return shared_prefix_length(decoder_.spec(), first.ids, row.ids, row.shareable_tokens(first));
}

std::int64_t MicroBatchRunner::tokens_of(const Example& row, const Example& first) const {
  return std::ssize(row.ids) - shared_tokens(row, first);
}

MicroBatchRunner::OutputRows MicroBatchRunner::add_rows(const MicroBatch& rows) {
  // A target is predicted from the token before it, but a score head reads the marked token itself.
  const int offset = decoder_.spec().head.labels != 0 ? 0 : 1;
  OutputRows outputs;
  for (const RowGroup& group : rows) {
    for (const Example* row : group) {
      outputs.counts.push_back(row->trained_tokens());
      const int length = row->input_tokens() + 1 - offset;
      if (length == 0) continue;
      if (row == group.front() || group.front()->input_tokens() == 0) {
        builder_.add_whole(row->ids, length);
      } else {
        builder_.add_branch(row->ids, shared_tokens(*row, *group.front()), length);
      }
      for (int position = 0; position < length; ++position) {
        if (!row->trained[position + offset]) continue;
        builder_.add_output(position);
        outputs.targets.push_back(row->ids[position + offset]);
      }
    }
  }
  return outputs;
}

std::vector<Outputs> MicroBatchRunner::divergences(const Batch& batch,
                                                   std::span<const std::int64_t> counts,
                                                   const PassSettings& settings,
                                                   const Training& training) {
  KBIT_CHECK(teacher_ && (settings.constant_gradient || !training.tape.is_on()));
  // The teacher goes first, so that its temporaries are gone before activations are saved.
  const Tensor taught = teacher_->hidden_states(batch, limits_.kv_blocks());
  const auto teacher_logits = [&](std::int64_t first_row, std::int64_t count) {
    return teacher_->logits(taught.slice(first_row, count), decoder_.spec().vocab_size);
  };
  const std::vector<float> results = backend_.download<float>(decoder_.token_divergences(
      decoder_.forward(batch, cache_, training), teacher_logits,
      {settings.outputs.beta, settings.outputs.temperature}, settings.adapter, training,
      settings.constant_gradient.value_or(0)));
  training.tape.backward();

  std::vector<Outputs> all(counts.size());
  const float* row = results.data();
  for (size_t i = 0; i < counts.size(); ++i) {
    for (std::int64_t token = 0; token < counts[i]; ++token, row += 2) {
      all[i].values.push_back(row[0]);
      all[i].statistics.push_back({.entropy = row[1]});
    }
  }
  return all;
}

std::vector<Outputs> MicroBatchRunner::forward(std::span<const ReplicaWork> round,
                                               const PassSettings& settings) {
  KBIT_CHECK(round.size() == 1);
  pending_.reset();
  const OutputRows rows = add_rows(round[0].rows);
  if (rows.targets.empty()) return outputs_of(rows.counts, {}, {});

  auto pass = std::make_unique<Pending>();
  Batch& batch = pass->batch = builder_.build();
  pass->tokens = {settings.adapter, 0, batch.ids.rows()};
  pass->outputs = {settings.adapter, 0, batch.outputs.rows()};
  batch.adapters = {&pass->tokens, 1};
  batch.output_adapters = {&pass->outputs, 1};
  const bool is_training = settings.pass == Pass::training;
  if (settings.pass != Pass::inference)
    pass->tape = is_training ? Tape(compute_) : Tape(compute_).paused();
  const Training training{pass->tape, round[0].dropout_seed,
                          is_training ? limits_.checkpointed_layers : 0,
                          limits_.offloads_activations};

  if (settings.outputs.kind == OutputKind::divergence)
    return divergences(batch, rows.counts, settings, training);
  const Value hidden = decoder_.forward(batch, cache_, training);
  const OutputSpec& wanted = settings.outputs;
  const TargetLogprobs head =
      wanted.kind == OutputKind::score_logits
          ? TargetLogprobs{decoder_.score_logits(hidden, settings.adapter, training)}
          : decoder_.token_logprobs(
                hidden, backend_.upload(rows.targets), settings.adapter, training,
                {wanted.temperature, wanted.has_statistics, settings.constant_gradient});
  pass->values = head.values;
  std::vector<Outputs> outputs = outputs_of(rows.counts, head.values.data, head.scores);
  if (settings.constant_gradient) {
    pass->tape.backward();
  } else if (is_training) {
    pending_ = std::move(pass);
  }
  return outputs;
}

void MicroBatchRunner::backward(std::span<const OutputGradient> gradients) {
  // A micro-batch without outputs has left no tape.
  const std::unique_ptr<Pending> pass = std::move(pending_);
  if (!pass) return;
  std::vector<float> joined;
  for (const OutputGradient& own : gradients) joined.insert(joined.end(), own.begin(), own.end());
  const Tensor& values = pass->values.data;
  KBIT_CHECK(std::ssize(joined) == values.rows() * values.cols());
  GradientSlot(pass->values).add(backend_.upload(joined, values.rows()));
  pass->tape.backward();
}

}  // namespace kbit::train
