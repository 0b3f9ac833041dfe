#include "nn/decoder.h"

#include <algorithm>
#include <utility>
#include <variant>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/interrupt.h"
#include "nn/output_rows.h"

namespace kbit {

namespace {

/// The mode for the rest of a forward pass once only the batch's output rows are left.
Mode output_mode(const Batch& batch, const Mode& mode) {
  return Mode::of(mode.tape, batch.output_adapters, mode.dropout_seed);
}

}  // namespace

Decoder::Decoder(DecoderSpec spec, Parameters parameters, std::shared_ptr<Group> ranks)
    : spec_(std::move(spec)),
      parameters_(std::move(parameters)),
      ranks_(std::move(ranks)),
      rope_tables_(spec_.ropes.size()),
      side_values_(spec_.side_values),
      embedding_(spec_, parameters_),
      norm_(spec_, parameters_, {ModuleName::final_norm}),
      head_(parameters_, {ModuleName::head}, -1) {
  parameters_.ranks = ranks_.get();
  Backend& backend = norm_.frozen().weight.backend();
  for (const RopeSpec& rope : spec_.ropes) ropes_.push_back(make_rope(backend, rope));
  for (int i = 0; i < std::ssize(spec_.layers); ++i)
    layers_.emplace_back(spec_, i, parameters_, *ranks_);
  shares_kv_ = std::ranges::any_of(spec_.states(), [](const StateSpec& state) {
    return std::holds_alternative<SharedKv>(state);
  });
}

void Decoder::prepare(const std::shared_ptr<Adapter>& adapter) {
  prepare_adapter(*adapter, parameters_);
  const auto head = adapter->find({ModuleName::head});
  if (head != adapter->end() && head->second.lora) head->second.lora->bias_gain = spec_.head.scale;
}

Value Decoder::run_layer(int index, const Value& x, const ForwardContext& context,
                         const Mode& mode) const {
  const Layer& layer = layers_[index];
  if (index < last_writer_) return layer.forward(x, context, mode);
  if (index > last_writer_) return layer.forward(x, context, output_mode(context.batch, mode));
  return layer.forward_outputs(x, context, mode, output_mode(context.batch, mode));
}

Tensor Decoder::forward(const Batch& batch, DecoderCache& cache) {
  Tape off;
  return forward(batch, cache, {off}).data;
}

Value Decoder::forward(const Batch& batch, DecoderCache& cache, const Training& training) {
  // The old tables are freed first, so that each step gets the same addresses, as CUDA graphs need.
  std::ranges::fill(rope_tables_, Tensor());
  for (size_t i = 0; i < ropes_.size(); ++i)
    rope_tables_[i] = batch.ids.backend().rope_table(batch.layout, ropes_[i]);
  Batch output_batch = batch;
  const bool drops_rows = batch.outputs.rows() != 0 && batch.outputs.rows() != batch.ids.rows();
  const bool needs_layout = shares_kv_ && drops_rows && !cache.holds_whole_sequences();
  if (needs_layout) output_batch.layout = layout_of_outputs(batch);
  std::ranges::fill(side_values_, Value());
  const ForwardContext context{batch, cache, rope_tables_, side_values_,
                               needs_layout ? &output_batch : nullptr};
  const Mode mode = Mode::of(training.tape, batch.adapters, training.dropout_seed);
  Value x = embedding_(batch, mode);
  for (int i = 0; i < std::ssize(layers_) && x.data.rows() != 0; ++i) {
    check_interrupt();
    if (i < training.checkpointed_layers) {
      x = ops::checkpoint(
          mode.tape, x, side_values_,
          [this, i, context, mode](Tape& tape, const Value& input, std::span<Value> side_values) {
            ForwardContext own = context;
            own.side_values = side_values;
            return run_layer(i, input, own, mode.on(tape));
          },
          training.offloads_inputs);
    } else {
      x = run_layer(i, x, context, mode);
    }
  }
  std::ranges::fill(side_values_, Value());
  return head_input(spec_, norm_, x, output_mode(batch, mode));
}

Value Decoder::score_logits(const Value& hidden, const Adapter* adapter,
                            const Training& training) const {
  KBIT_CHECK(spec_.head.labels != 0);
  Value logits = all_logits(hidden, {training.tape, adapter, training.dropout_seed});
  // The gradient of a replicated value is the sum of the ranks' gradients.
  if (ranks_->rank() != 0 && training.tape.needs_grad(logits))
    training.tape.record_change(logits, [](const Tensor& dy) { dy.backend().clear(dy); });
  return logits;
}

Value Decoder::all_logits(const Value& hidden, const Mode& mode) const {
  if (spec_.head.labels != 0) return head_(hidden, mode, {});
  return ops::all_gather_columns(mode.tape, head_(hidden, mode, {.softcap = spec_.head.softcap}),
                                 spec_.head.vocab_shards, *ranks_);
}

Tensor Decoder::logits(const Tensor& hidden, std::span<const AdapterSegment> adapters) const {
  Tape off;
  return all_logits({hidden}, Mode::of(off, adapters)).data;
}

std::uint64_t Decoder::pruned_bytes(const Backend& backend, std::int64_t requests,
                                    const Adapter* adapter) const {
  Tape off;
  if (ranks_->size() > 1 || head_.is_adapted({off, adapter})) return 0;
  return backend.pruned_bytes({head_.frozen()[0], spec_.head.softcap}, requests);
}

Tensor Decoder::select_tokens(const Tensor& hidden, std::span<const SampleRequest> requests,
                              std::span<const AdapterSegment> adapters) const {
  Tape off;
  if (ranks_->size() > 1 || head_.is_adapted(Mode::of(off, adapters)))
    return hidden.backend().sample(logits(hidden, adapters), requests);
  return hidden.backend().select_tokens(hidden, {head_.frozen()[0], spec_.head.softcap}, requests);
}

std::int64_t Decoder::loss_chunk_rows(const DecoderSpec& spec, const Backend& backend) {
  // Each chunk reads or transposes the whole head, so chunks should not be small.
  constexpr std::int64_t kGpuLogits = 1 << 27;
  if (backend.capabilities().needs_large_batches)
    return std::clamp<std::int64_t>(kGpuLogits / spec.vocab_size, 512, 2048);
  constexpr std::int64_t kLogits = 1 << 25;
  return std::clamp<std::int64_t>(kLogits / spec.vocab_size, 192, 576);
}

ops::HeadLossResult Decoder::head_losses(const Value& hidden, const Mode& mode,
                                         ops::HeadLoss loss) const {
  const std::int64_t rows = std::max<std::int64_t>(1, hidden.data.rows());
  const Backend& backend = hidden.data.backend();
  const std::int64_t most = loss_chunk_rows(spec_, backend);
  const auto evenly = [rows](std::int64_t limit) {
    return divide_up(rows, divide_up(rows, limit));
  };
  const LmHead head{head_.frozen()[0], spec_.head.softcap};
  // A paused tape takes the fused path too, so that it gives the bits of a training step.
  const bool is_training = mode.tape.is_on() || !mode.tape.is_exact();
  if (is_training && !loss.teacher && ranks_->size() == 1 && !head_.is_adapted(mode) &&
      backend.fuses_loss(head)) {
    // The fused kernel needs a third of the memory for each row.
    loss.chunk_rows = evenly(3 * most);
    if (!mode.tape.needs_grad(hidden)) loss.weight = 0;
    return ops::fused_head_losses(hidden.data, head, loss);
  }
  loss.chunk_rows = evenly(most);
  const auto chunk_logits = [&](Tape& tape, const Value& part, std::int64_t first_row) {
    Mode own = mode.on(tape);
    if (own.dropout_seed) *own.dropout_seed += first_row << 20;
    return all_logits(part, own);
  };
  return ops::head_losses(mode.tape, hidden, chunk_logits, loss);
}

Tensor Decoder::token_losses(const Tensor& hidden, const Tensor& targets,
                             const Adapter* adapter) const {
  Tape off;
  return head_losses({hidden}, {off, adapter}, {.targets = targets}).losses;
}

Tensor Decoder::token_divergences(const Value& hidden, const ops::TeacherLogits& teacher,
                                  const DivergenceParams& params, const Adapter* adapter,
                                  const Training& training, float weight) const {
  const ops::HeadLossResult result =
      head_losses(hidden, {training.tape, adapter, training.dropout_seed},
                  {.temperature = params.temperature,
                   .weight = weight,
                   .teacher = teacher,
                   .beta = params.beta});
  if (result.d_hidden) GradientSlot(hidden).add(result.d_hidden);
  return result.losses;
}

TargetLogprobs Decoder::token_logprobs(const Value& hidden, const Tensor& targets,
                                       const Adapter* adapter, const Training& training,
                                       const LogprobOptions& options) const {
  Backend& backend = hidden.data.backend();
  const Mode mode{training.tape, adapter, training.dropout_seed};
  // Through a frozen head, a row's gradient is its weight times a vector that does not depend on
  // the weight, so that vector is computed now. An adapted head sums over the rows, and must wait.
  const bool is_deferred = !options.constant_gradient && head_.is_adapted(mode);
  ops::HeadLoss loss{.targets = targets,
                     .temperature = options.temperature,
                     .has_statistics = options.has_statistics,
                     .weight = is_deferred ? 0 : -options.constant_gradient.value_or(1)};
  const ops::HeadLossResult first = head_losses(hidden, mode, loss);
  const Tensor losses = backend.temporary(DType::float32, first.losses.rows(), 1);
  backend.copy({first.losses, 0, 1}, losses, Into::replace);
  TargetLogprobs result{{backend.scale_add(losses, -1, {})}, first.losses};

  if (options.constant_gradient) {
    if (first.d_hidden) GradientSlot(hidden).add(first.d_hidden);
  } else if (first.d_hidden) {
    mode.tape.record(result.values,
                     [dx = GradientSlot(hidden), rows = first.d_hidden](const Tensor& dy) {
                       dy.backend().scale_rows(rows, dy);
                       dx.add(rows);
                     });
  } else if (is_deferred && mode.tape.is_on()) {
    loss.has_statistics = false;
    loss.weight = -1;
    mode.tape.record(result.values, [this, hidden, mode, loss](const Tensor& dy) mutable {
      loss.row_weights = dy;
      GradientSlot(hidden).add(head_losses(hidden, mode, loss).d_hidden);
    });
  }
  return result;
}

}  // namespace kbit
