// Scores one or several models on the same rows (`kbit eval --data`).
#include <algorithm>
#include <deque>
#include <optional>
#include <utility>

#include "base/log.h"
#include "formats/output.h"
#include "model/digest.h"
#include "model/loading/memory_plan.h"
#include "runtime/model_state.h"
#include "train/eval/answer_file.h"
#include "train/eval/held_out.h"
#include "train/eval/scored_model.h"
#include "train/placement.h"
#include "train/plan.h"

namespace kbit {
namespace {

/// A model on its way through an evaluation.
struct Candidate {
  explicit Candidate(OpenedModel model) : opened(std::move(model)) {}

  OpenedModel opened;
  train::DataOptions sources;
  std::optional<train::ScoredModel> scorer;
  std::optional<LoadPlan> plan;
  RowEvaluation result;
  /// The scores without any adapter, and those of the model as it was given.
  std::shared_ptr<const train::Measurement> base;
  std::shared_ptr<const train::Measurement> own;
};

/// A deque never moves its elements, which refer to their own members.
using Candidates = std::deque<Candidate>;

/// Makes all models read the rows that the adapters' runs held out.
void narrow_all_to_held_out(Candidates& candidates, const RowEvalOptions& options) {
  const auto has_adapter = [](const Candidate& one) { return one.opened.adapter.has_value(); };
  const auto found = std::ranges::find_if(candidates, has_adapter);
  Candidate& first = found != candidates.end() ? *found : candidates.front();
  narrow_to_held_out(first.opened, options, first.sources);
  const auto digest_of = [](const Candidate& one) {
    return one.sources.only_held_out ? one.sources.only_held_out->digest : 0;
  };
  for (Candidate& other : candidates) {
    if (&other == &first) continue;
    if (!has_adapter(other)) {
      other.sources = first.sources;
      other.sources.max_length =
          std::min(first.sources.max_length, other.opened.architecture.spec.max_positions);
      other.opened.options.allow_special_tokens = first.opened.options.allow_special_tokens;
      continue;
    }
    narrow_to_held_out(other.opened, options, other.sources);
    if (digest_of(other) == digest_of(first)) continue;
    throw error("{} and {} held out different rows, so each may have trained on the other's",
                first.opened.adapter->name(), other.opened.adapter->name())
        .cure("leave out --held-out, and give --data rows that neither was trained on");
  }
}

bool was_tuned_on_preferences(const Candidate& one) {
  const std::optional<fs::path> file =
      one.opened.adapter ? one.opened.adapter->find(train::kDataRecordFile) : std::nullopt;
  return file && train::DataRecord::read(*file).has_preferences;
}

void read_all_rows(Candidates& candidates, const RowEvalOptions& options,
                   const train::RewardSet& metrics) {
  const bool compares_pairs = std::ranges::any_of(candidates, was_tuned_on_preferences);
  for (Candidate& one : candidates) {
    if (train::generates_answers(options)) one.opened.require_language_model("generate answers");
    one.sources = data_options(one.opened, options);
    one.sources.is_only_scored = true;
    one.sources.accepts_prompts = train::generates_answers(options);
    one.sources.accepts_pairs = compares_pairs;
    one.sources.keeps_rows = train::generates_answers(options) || candidates.size() > 1;
  }
  if (options.held_out) narrow_all_to_held_out(candidates, options);
  for (Candidate& one : candidates) one.scorer.emplace(one.opened, options, one.sources, metrics);
}

bool have_same_base(const Candidate& a, const Candidate& b) {
  return !a.opened.resizing && !b.opened.resizing &&
         a.opened.repository.absolute_name() == b.opened.repository.absolute_name() &&
         a.opened.repository.commit() == b.opened.repository.commit() &&
         a.plan->compute == b.plan->compute && a.plan->spec == b.plan->spec &&
         model_digest(*a.plan) == model_digest(*b.plan);
}

/// Loads the base that `group` shares, scores each of its models, and frees the base.
void score_on_one_base(std::span<Candidate* const> group, const RowEvalOptions& options,
                       bool is_comparison) {
  OpenedModel& opened = group.front()->opened;
  LoadPlan& plan = *group.front()->plan;
  opened.start_ranks();
  train::MemoryNeeds needs{.tokens = batch_tokens(opened.options, *opened.backend),
                           .rows = std::max(1, options.max_num_seqs)};
  // A forward pass without a tape needs no more memory than one that checkpoints every layer.
  needs.checkpointed_layers = plan.spec.layers.size();
  for (Candidate* one : group) {
    one->opened.backend = opened.backend;
    one->scorer->add_needs(plan, needs);
  }
  Backend& backend = *opened.backend;
  const TrainingMemory memory = train::place_for_training(opened, plan, needs);
  require_training_fit(memory);

  std::unique_ptr<Decoder> decoder = opened.load_decoder(plan, backend);
  const train::LoadedBase base{backend, *decoder, plan, {memory.pass_tokens, needs.rows}};
  for (Candidate* one : group) {
    const auto measure = [&](const std::shared_ptr<const Adapter>& adapter) {
      const std::string name = adapter ? one->opened.adapter->name() : opened.repository.name();
      if (is_comparison) log::info("scoring {}", name);
      return std::make_shared<const train::Measurement>(one->scorer->measure(base, adapter, name));
    };
    const std::optional<AdapterPlan>& adapter = one->opened.adapter_plan;
    // A base has no scores of its own if only the adapter has the score head.
    if (!adapter || (options.scores_base && !plan.modules.back().is_new)) {
      const auto known = std::ranges::find_if(group, [&](const Candidate* other) {
        return other->base && other->scorer->has_same_rows(*one->scorer);
      });
      one->base = known != group.end() ? (*known)->base : measure(nullptr);
    }
    one->own = adapter ? measure(load_frozen_adapter(*adapter, plan, backend, *decoder)->modules)
                       : one->base;
    one->result = one->scorer->describe(plan, memory);
  }
  decoder.reset();
  opened.workers.reset();
  backend.release_unused_memory();
}

/// Returns the scores of an adapter's base, or null.
const train::Measurement* base_beside(const Candidate& one) {
  return one.base != one.own ? one.base.get() : nullptr;
}

RowEvaluation result_with_figures(const Candidate& one, const train::Measurement* baseline) {
  RowEvaluation result = one.result;
  static_cast<RowScore&>(result) = one.own->score;
  result.figures = baseline != nullptr ? train::figures_of(one.own->series, baseline->series)
                                       : train::figures_of(one.own->series);
  if (const train::Measurement* base = base_beside(one)) {
    result.base = base->score;
    result.base->figures = train::figures_of(base->series);
  }
  return result;
}

Inputs evaluation_inputs(const Candidates& candidates, const RowEvalOptions& options) {
  Inputs inputs;
  for (const Candidate& one : candidates) {
    const Inputs own = one.opened.inputs(options.data_paths());
    inputs.insert(inputs.end(), own.begin(), own.end());
  }
  return inputs;
}

std::vector<RowEvaluation> evaluate_candidates(Candidates& candidates,
                                               const RowEvalOptions& options) {
  const bool is_comparison = candidates.size() > 1;
  const train::RewardSet metrics = train::RewardSet::for_metrics(options);
  std::optional<OutputFile> answer_file;
  if (!options.save_answers.empty())
    answer_file.emplace(options.save_answers, options.overwrite,
                        evaluation_inputs(candidates, options));
  read_all_rows(candidates, options, metrics);

  std::vector<std::vector<Candidate*>> groups;
  for (Candidate& one : candidates) {
    one.opened.read_headers();
    one.plan = plan_for_training(one.opened);
    log_warnings(*one.plan);
    const auto group = std::ranges::find_if(
        groups, [&](const auto& members) { return have_same_base(*members.front(), one); });
    (group != groups.end() ? *group : groups.emplace_back()).push_back(&one);
  }
  for (const std::vector<Candidate*>& group : groups)
    score_on_one_base(group, options, is_comparison);

  std::vector<RowEvaluation> results;
  std::vector<train::ModelAnswers> answers;
  for (const Candidate& one : candidates) {
    const train::Measurement* base = base_beside(one);
    const train::Measurement* first = results.empty() ? nullptr : candidates.front().own.get();
    results.push_back(result_with_figures(one, is_comparison ? first : base));
    answers.push_back({one.opened.adapter ? one.opened.adapter->name() : one.opened.name,
                       &one.own->answers,
                       base != nullptr && !is_comparison ? &base->answers : nullptr});
  }
  if (answer_file) {
    train::write_answer_file(answer_file->path(), answers);
    answer_file->commit();
  }
  return results;
}

}  // namespace

std::vector<RowEvaluation> compare_on_rows(const std::vector<std::string>& models,
                                           const RowEvalOptions& options) {
  if (models.empty()) throw error("there is no model to score").cure("name one or more");
  if (models.size() > 1 && !options.adapter.empty()) {
    throw error("--adapter would apply to all {} models", models.size())
        .cure("name the adapter as one of the models");
  }
  for (const std::string& path :
       models.size() > 1 ? options.data_paths() : std::vector<std::string>()) {
    std::error_code unknown;
    if (path != "-" && !fs::is_fifo(path, unknown)) continue;
    throw error("each model reads the data, but {} can be read only once", path)
        .cure("give a file");
  }
  Candidates candidates;
  for (const std::string& model : models) {
    candidates.emplace_back(OpenedModel(model, options, QuantPolicy(options)));
    candidates.back().opened.backend = candidates.front().opened.backend;
  }
  return evaluate_candidates(candidates, options);
}

RowEvaluation evaluate_rows(const std::string& model, const RowEvalOptions& options) {
  return compare_on_rows({model}, options).front();
}

RowEvaluation evaluate_rows(Model& model, RowEvalOptions options) {
  const EngineCall call(model);
  Candidates candidates;
  candidates.emplace_back(call.reopened(options));
  return evaluate_candidates(candidates, options).front();
}

}  // namespace kbit
