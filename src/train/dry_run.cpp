// The dry run, which plans a run and previews its examples without training.
#include <algorithm>
#include <limits>

#include "base/log.h"
#include "formats/weight_files.h"
#include "runtime/model_state.h"
#include "train/checkpoint/training_output.h"
#include "train/estimate.h"
#include "train/eval/held_out.h"
#include "train/eval/held_out_metric.h"
#include "train/report/summary.h"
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

TrainingPreview preview_on(OpenedModel& opened, const TrainOptions& options, int examples) {
  const train::MethodInfo& info = train::method_info(options.method);
  const train::OptimizerConfig optimizer_config(options, info.learning_rate);
  opened.data_parallel_size = options.data_parallel_size;
  const std::optional<fs::path> checkpoint =
      options.output_dir.empty() ? std::nullopt : check_training_output(opened, options);
  const train::RunState state = checkpoint ? train::RunState::read(*checkpoint) : train::RunState();
  const TrainOptions run = options_in_force(opened, options, state);
  const std::unique_ptr<train::Method> method = info.make(run);
  const train::ModelText text = read_model_text(opened);
  const train::TrainingPlan plan =
      make_training_plan(opened, run, *method, text, optimizer_config.learning_rate, state.compat);
  check_held_out_file(opened, run, plan.data);
  if (has_weights(opened.repository) && !opened.needs_download()) opened.read_headers();
  const EvalPrompts samples = make_eval_prompts(opened, run, text, plan);
  const train::HeldOutMetric metric(opened, run, text, plan.data.held_out);
  const ResourcePlan resources(opened, run, optimizer_config,
                               metric.with_needs(needs_of_plan(opened, *method, plan, samples)),
                               tokens_to_train(opened, run, text, plan.data, checkpoint));
  log_plan(opened, run, resources, text, plan, info.name);
  if (!resources.memory.fits())
    log::warning("{}", lack_of_training_memory(resources.memory).what());

  const train::Dataset& data = plan.data.train;
  std::vector<std::int64_t> trained(data.examples.size());
  std::ranges::transform(data.examples, trained.begin(), &train::Example::trained_tokens);
  TrainingPreview preview{
      .rows = data.rows,
      .dropped = data.dropped,
      .truncated = data.truncated,
      .held_out_rows = plan.data.held_out.rows,
      .held_out_dropped = plan.data.held_out.dropped,
      .lengths = spread_of(data.lengths()),
      .trained_lengths = spread_of(std::move(trained)),
      .tokens = data.tokens(),
      .trained_tokens = data.trained_tokens(),
      .steps = plan.batches.steps(),
      .memory = resources.memory,
      .estimated_seconds =
          opened.options.assume_gpu_memory != 0
              ? std::numeric_limits<double>::quiet_NaN()
              : method->estimate_seconds(
                    plan, {resources.model, resources.adapter, resources.limits, *opened.backend})};
  for (std::int64_t i = 0; i < std::min<std::int64_t>(examples, data.examples.size()); ++i) {
    preview.examples.push_back(shown(data.examples[i], *text.tokenizer));
    preview.examples.back().label = data.label_name(i, plan.data.classes);
  }
  return preview;
}

}  // namespace

TrainingPreview preview_training(const std::string& model, const TrainOptions& options,
                                 int examples) {
  OpenedModel opened(model, options, QuantPolicy(options));
  return preview_on(opened, options, examples);
}

TrainingPreview preview_training(Model& model, TrainOptions options, int examples) {
  const EngineCall call(model);
  OpenedModel opened = call.reopened(options);
  return preview_on(opened, options, examples);
}

}  // namespace kbit
