#include "train/eval/held_out_metric.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"

namespace kbit::train {

HeldOutMetric::HeldOutMetric(const OpenedModel& opened, const TrainOptions& options,
                             const ModelText& text, const Dataset& held_out)
    : opened_(opened), options_(options) {
  constexpr int kBatch = 8;
  if (options.metric.empty()) return;
  if (held_out.examples.empty()) {
    throw error("--metric scores held-out rows, but there are none")
        .cure("add --eval-fraction or --eval-data");
  }
  if (held_out.kind == RowKind::classes || held_out.kind == RowKind::scored_pairs) {
    throw error("--metric scores generated answers, but --method {} trains a score head",
                options.method)
        .cure("leave it out; the log has the held-out accuracy");
  }
  MetricOptions limits = static_cast<const MetricOptions&>(options);
  if (held_out.kind == RowKind::prompts && limits.max_tokens == 0)
    limits.max_tokens = options.max_completion_length;
  task_.emplace(RewardSet::for_metrics(options), limits, held_out, text, options.eos_token,
                opened.architecture.spec, kBatch);
}

MemoryNeeds HeldOutMetric::with_needs(MemoryNeeds needs) const {
  if (!task_) return needs;
  needs.eval_kv_cache = std::max(needs.eval_kv_cache,
                                 task_->prompts().bytes(*opened_.backend, opened_.architecture.spec,
                                                        opened_.policy.compute()));
  return needs;
}

void HeldOutMetric::measure(Decoder& decoder, Compute compute,
                            const std::shared_ptr<Adapter>& adapter, TrainResult& result) const {
  if (!task_) return;
  try {
    // The adapter may have been restored from the best checkpoint.
    decoder.prepare(adapter);
    Backend& backend = *opened_.backend;
    const ScoredAnswers base = task_->measure(backend, decoder, compute, nullptr, "the base");
    const ScoredAnswers own = task_->measure(backend, decoder, compute, adapter, "the adapter");
    result.base_task_metrics = figures_of(base.series);
    result.task_metrics = figures_of(own.series, base.series);
  } catch (...) {
    log::warning("the adapter in {} is finished, and only its --metric is missing",
                 options_.output_dir);
    throw;
  }
}

}  // namespace kbit::train
