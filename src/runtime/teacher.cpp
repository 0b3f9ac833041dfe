#include "runtime/teacher.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "model/loading/memory_plan.h"

namespace kbit::train {

Teacher::Teacher(std::unique_ptr<Decoder> decoder, std::shared_ptr<const Adapter> adapter,
                 Compute compute)
    : decoder_(std::move(decoder)), adapter_(std::move(adapter)), compute_(compute) {}

std::uint64_t Teacher::bytes(const LoadPlan& plan, const Backend& backend, int tokens,
                             int kv_blocks, std::int64_t logit_rows) {
  const DecoderSpec& spec = plan.spec;
  std::uint64_t resident =
      plan.adapter_bytes +
      kv_blocks * DecoderCache::whole_sequence_block_bytes(backend, spec, plan.compute);
  for (const ModulePlan& module : plan.modules) resident += resident_bytes(plan, module, backend);
  if (!backend.capabilities().host_memory) resident += program_bytes(plan, backend);
  return resident + std::max(staging_bytes(plan), pass_bytes(spec, tokens, logit_rows));
}

Tensor Teacher::hidden_states(Batch batch, int kv_blocks) {
  KBIT_CHECK(batch.unshared.empty());
  if (!cache_ || cache_->size().kv_blocks[0] != kv_blocks) {
    cache_.reset();
    cache_ = DecoderCache::for_whole_sequences(batch.ids.backend(), decoder_->spec(), compute_,
                                               kv_blocks);
  }
  const AdapterSegment tokens{adapter_.get(), 0, batch.ids.rows()};
  const AdapterSegment outputs{adapter_.get(), 0, batch.outputs.rows()};
  batch.adapters = {&tokens, 1};
  batch.output_adapters = {&outputs, 1};
  return decoder_->forward(batch, *cache_);
}

Tensor Teacher::logits(const Tensor& hidden, std::int64_t vocab_size) const {
  const AdapterSegment rows{adapter_.get(), 0, hidden.rows()};
  Tensor all = decoder_->logits(hidden, {&rows, 1});
  if (all.cols() == vocab_size) return all;
  Tape off;
  return ops::slice_columns(off, {all}, 0, vocab_size).data;
}

}  // namespace kbit::train
