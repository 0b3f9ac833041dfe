#include "train/eval/scored_model.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/random.h"
#include "runtime/model_state.h"
#include "runtime/ranks/driver.h"
#include "text/output/output_syntax.h"
#include "train/eval/answer_scoring.h"
#include "train/eval/head_scores.h"
#include "train/plan.h"
#include "train/step.h"

namespace kbit::train {

namespace {

/// Takes the losses of chosen and rejected completions, in turn, and returns the scores of the
/// pairs.
std::vector<Series> pair_series(const Series& losses) {
  Series accuracy{.name = "preference_accuracy"};
  Series margin{.name = "logps/margin"};
  for (size_t i = 0; i + 1 < losses.rows.size(); i += 2) {
    const double lead = losses.rows[i + 1].sum - losses.rows[i].sum;
    accuracy.rows.push_back({lead > 0 ? 1.0 : 0.0, 1});
    margin.rows.push_back({lead, 1});
    accuracy.keys.push_back(mix_bits(losses.keys[i]) ^ losses.keys[i + 1]);
  }
  margin.keys = accuracy.keys;
  return {margin, accuracy};
}

}  // namespace

ScoredModel::ScoredModel(const OpenedModel& opened, const RowEvalOptions& options,
                         const DataOptions& sources, const RewardSet& metrics)
    : opened_(opened),
      max_length_(sources.max_length),
      text_(read_model_text(opened)),
      data_(opened.architecture.score_head ? read_head_rows(opened, sources, text_)
                                           : read_training_data(opened, sources, text_)) {
  if (!generates_answers(options)) return;
  task_.emplace(metrics, options, data_.train, text_, sources.eos_token, opened.architecture.spec,
                options.max_num_seqs);
}

void ScoredModel::add_needs(const LoadPlan& plan, MemoryNeeds& needs) const {
  const MemoryNeeds own = needs_of(data_);
  needs.data += own.data;
  needs.longest_row = std::max(needs.longest_row, own.longest_row);
  needs.tokens = std::max(needs.tokens, own.tokens);
  if (opened_.adapter_plan)
    needs.adapter = std::max(needs.adapter, opened_.adapter_plan->resident_bytes());
  if (!task_) return;
  needs.eval_kv_cache = std::max(needs.eval_kv_cache,
                                 task_->prompts().bytes(*opened_.backend, plan.spec, plan.compute));
}

bool ScoredModel::has_same_rows(const ScoredModel& other) const {
  return data_.digest == other.data_.digest &&
         (!task_ || task_->prompts().end_ids() == other.task_->prompts().end_ids());
}

void ScoredModel::add_token_scores(const LoadedBase& base, const Adapter* adapter,
                                   Measurement& result) const {
  const std::vector<Example>& examples = data_.train.examples;
  const auto runner =
      ranks::make_micro_batch_runner(base.backend, base.decoder, base.plan.compute, base.limits);
  std::vector<Group> groups;
  groups.reserve(examples.size());
  for (const Example& example : examples) groups.push_back({Sequence{&example}});
  const std::vector<GroupOutputs> outputs = evaluate_groups(*runner, adapter, groups, {});

  Series loss{.name = "loss", .keys = example_keys(data_.train), .is_lower_better = true};
  std::vector<RowSum> hits;
  for (size_t i = 0; i < examples.size(); ++i) {
    // Scores per token can be paired only where both models have the same tokens to predict.
    for (const Answer& answer : examples[i].answers()) {
      for (const TokenId id : answer.ids) loss.keys[i] = mix_bits(loss.keys[i] ^ id);
    }
    const Outputs& tokens = outputs[i].front();
    loss.rows.push_back({-tokens.sum(), static_cast<double>(tokens.values.size())});
    RowSum& right = hits.emplace_back(RowSum{0, loss.rows.back().count});
    for (const TokenStatistics& token : tokens.statistics) right.sum += token.hit;
  }
  if (data_.train.kind == RowKind::pairs) {
    result.series = pair_series(loss);
    // The loss and the token accuracy are those of the chosen completions.
    for (size_t i = 1; i < examples.size(); i += 2) loss.rows[i] = hits[i] = {};
  }
  result.score.loss = estimate_mean(loss.rows).value;
  result.score.accuracy = estimate_mean(hits).value;
  result.series.push_back(loss);
  result.series.push_back({"mean_token_accuracy", loss.keys, std::move(hits)});
}

Measurement ScoredModel::measure(const LoadedBase& base,
                                 const std::shared_ptr<const Adapter>& adapter,
                                 const std::string& name) const {
  Measurement result{.score = {.loss = std::nan(""), .accuracy = std::nan("")}};
  if (data_.train.kind != RowKind::prompts) {
    if (opened_.architecture.score_head) {
      add_head_scores(base, adapter.get(), data_.train, result);
    } else {
      add_token_scores(base, adapter.get(), result);
    }
    if (!std::isfinite(result.score.loss)) throw not_finite_error();
  }
  if (!task_) return result;
  result.answers = task_->measure(base.backend, base.decoder, base.plan.compute, adapter, name);
  result.series.insert(result.series.end(), result.answers.series.begin(),
                       result.answers.series.end());
  result.score.answers = result.answers.texts;
  const auto* syntax = text_.chat ? text::detect_tool_syntax(*text_.chat) : nullptr;
  for (size_t i = 0; i < result.score.answers.size(); ++i) {
    if (const std::optional<std::string> reference = task_->prompts().reference(i))
      score_answer(result.score.answers[i], *reference, syntax, result.score.score);
  }
  return result;
}

RowEvaluation ScoredModel::describe(const LoadPlan& plan, const TrainingMemory& memory) const {
  RowEvaluation result;
  result.rows = data_.train.rows - std::ssize(data_.train.dropped);
  const std::vector<Example>& examples = data_.train.examples;
  const size_t stride = data_.train.kind == RowKind::pairs ? 2 : 1;
  for (size_t i = 0; i < examples.size() && !opened_.architecture.score_head; i += stride)
    result.tokens += examples[i].trained_tokens();
  result.model =
      opened_.describe(plan, {.weights = memory.weights, .fitting_context = max_length_});
  if (!task_) return result;
  result.prompts = task_->prompts().prompts();
  result.references = task_->prompts().references();
  return result;
}

}  // namespace kbit::train
