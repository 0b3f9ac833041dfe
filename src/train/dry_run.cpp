// The dry run.
#include <algorithm>

#include "formats/weight_files.h"
#include "train/checkpoint/training_output.h"
#include "train/estimate.h"
#include "train/eval/held_out.h"
#include "train/report/run_log.h"
#include "train/settings.h"

namespace kbit {
namespace {

TrainingPreview::Lengths spread_of(std::vector<std::int64_t> lengths) {
  std::ranges::sort(lengths);
  const size_t last = lengths.size() - 1;
  return {lengths[0], lengths[last / 2], lengths[last - last / 20], lengths[last]};
}

TrainingPreview::Example shown(const train::Example& example, const text::Tokenizer& tokenizer) {
  constexpr TokenId kUntrained = -100;
  std::vector<TokenId> labels = example.ids;
  for (size_t i = 0; i < labels.size(); ++i) {
    if (!example.trained[i]) labels[i] = kUntrained;
  }
  return {example.ids, std::move(labels), train::preview(example, tokenizer)};
}

}  // namespace

TrainingPreview preview_training(const std::string& model, const TrainOptions& options,
                                 int examples) {
  const train::OptimizerRecipe recipe(options);
  OpenedModel opened(model, options, QuantPolicy(options));
  opened.data_parallel_size = options.data_parallel_size;
  const std::optional<fs::path> checkpoint =
      options.output_dir.empty() ? std::nullopt : check_training_output(opened, options);
  const train::RunState state = checkpoint ? train::RunState::read(*checkpoint) : train::RunState();
  const TrainOptions run = as_first_understood(options, state);
  const train::ModelText text = read_model_text(opened);
  const train::Course course = make_course(opened, run, text, recipe.learning_rate, state.rules);
  check_held_out_file(opened, run, course.data);
  if (has_weights(opened.repository) && !opened.needs_download()) opened.read_headers();
  const Questions samples = sample_questions(opened, run, text, course);
  const TrainingPlan plan(opened, run, recipe, needs_of_course(opened, course, samples),
                          tokens_to_train(opened, run, text, course.data, checkpoint));
  announce(opened, run, plan, text, course,
           settings_in_force(opened, plan, run, recipe, course.data));

  const train::Dataset& data = course.data.train;
  std::vector<std::int64_t> trained(data.examples.size());
  std::ranges::transform(data.examples, trained.begin(), &train::Example::trained_tokens);
  TrainingPreview preview{.rows = data.rows,
                          .dropped = data.dropped,
                          .truncated = data.truncated,
                          .held_out_rows = course.data.held_out.rows,
                          .held_out_dropped = course.data.held_out.dropped,
                          .lengths = spread_of(data.lengths()),
                          .trained_lengths = spread_of(std::move(trained)),
                          .tokens = data.tokens(),
                          .trained_tokens = data.trained_tokens(),
                          .steps = course.batches.steps(),
                          .memory = plan.memory,
                          .estimated_seconds = train::estimate_seconds(
                              course, plan.model, plan.adapter, plan.limits, *opened.backend)};
  for (const train::Example& example : data.examples) {
    if (std::ssize(preview.examples) >= examples) break;
    preview.examples.push_back(shown(example, *text.tokenizer));
  }
  return preview;
}

}  // namespace kbit
