// Fine-tuning with LoRA adapters. Each field of the options is the command-line option of the same
// name, and takes the same values.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "kbit/data.h"
#include "kbit/doctor.h"
#include "kbit/figure.h"
#include "kbit/method.h"
#include "kbit/model.h"
#include "kbit/online.h"
#include "kbit/publish.h"
#include "kbit/reward.h"
#include "kbit/train_log.h"

namespace kbit {

/// A model, and the rows that it is to be trained or scored on.
struct RowOptions : LoadOptions, RowFormat {
  /// Files or folders. "-" is standard input.
  std::vector<std::string> data;
  /// Data sets with options of their own, which are read after `data`.
  std::vector<DatasetSource> datasets;

  /// Returns the paths of `data` and of `datasets`.
  std::vector<std::string> data_paths() const {
    std::vector<std::string> paths = data;
    for (const DatasetSource& source : datasets) paths.push_back(source.path);
    return paths;
  }
};

struct OptimizerOptions {
  /// The optimizer, under one of Trainer's names.
  std::string optim = "adamw_torch";
  /// Extra arguments for the optimizer, as "key=value,key=value".
  std::string optim_args;
  /// The peak learning rate depends on the method by default: for SFT it is 2e-4. Lion takes a
  /// quarter of it.
  std::optional<double> learning_rate;
  /// LoRA+ multiplies the learning rate of the B matrices, and of vectors, by this ratio.
  double loraplus_lr_ratio = 1;
  double weight_decay = 0;
  std::optional<double> adam_beta1;
  std::optional<double> adam_beta2;
  std::optional<double> adam_epsilon;
  /// 0 turns clipping off.
  double max_grad_norm = 1;
};

/// How often something is done during a run.
struct Cadence {
  /// "steps", "epoch" or "no". Empty means "steps" if those are set, and otherwise the default.
  std::string strategy;
  /// The interval in steps, or below 1 a fraction of the run. 0 is unset.
  double steps = 0;
};

/// `TrainOptions::on_log` may throw this to end the run after the current step, with a finished
/// adapter.
struct StopTraining {};

struct TrainOptions : RowOptions,
                      OptimizerOptions,
                      MethodOptions,
                      PolicyGradientOptions,
                      RewardOptions,
                      TrackingOptions,
                      PushOptions {
  std::string output_dir;
  bool overwrite = false;
  /// A checkpoint, or a folder of them. Empty means the newest in `output_dir`, if there is any.
  std::optional<std::string> resume_from_checkpoint;

  std::vector<std::string> eval_data;
  /// Rows are held out by a hash of their prompt and `data_seed`, so this is the expected fraction.
  double eval_fraction = 0;
  std::uint64_t data_seed = 42;
  /// Unless empty, a file to write the held-out rows to, as JSON Lines.
  std::string save_held_out;

  // These options make a new adapter. One that is trained further keeps its own settings.
  bool use_peft = true;
  int lora_r = 16;
  double lora_alpha = 32;
  double lora_dropout = 0;
  /// Empty means "all-linear".
  std::vector<std::string> lora_target_modules;
  /// Stacked MoE experts and routers, which PEFT adapts as parameters.
  std::vector<std::string> lora_target_parameters;
  std::vector<std::string> lora_modules_to_save;
  /// JSON objects, from a regular expression to a rank or an alpha.
  std::string lora_rank_pattern;
  std::string lora_alpha_pattern;
  bool use_rslora = false;
  bool use_dora = false;
  /// Also trains the embedding's and the head's rows for those tokens of the data whose rows are
  /// zero or equal to another token's, as PEFT's `trainable_token_indices`.
  bool train_untrained_tokens = true;

  int per_device_train_batch_size = 8;
  int gradient_accumulation_steps = 1;
  bool packing = false;
  bool shuffle = true;
  /// TRL's extra shuffle before training, which does not change `shuffle`. When resuming a run from
  /// before `rules_version`, it still does.
  std::optional<bool> shuffle_dataset;
  std::uint64_t seed = 42;

  double num_train_epochs = 1;
  /// Overrides the epochs if positive.
  int max_steps = -1;
  std::string lr_scheduler_type = "linear";
  /// Extra arguments for the schedule, as a JSON object.
  std::string lr_scheduler_kwargs;
  /// A count of steps, or below 1 a fraction of the run.
  double warmup_steps = 0;
  double warmup_ratio = 0;

  /// Uses activation checkpointing in every layer, or in none. Unset means in as many as memory
  /// demands.
  std::optional<bool> gradient_checkpointing;
  /// The number of replicas of the model. They divide each step's rows, so the batch stays the
  /// same.
  int data_parallel_size = 1;

  /// By default, every step of a short run is logged, and every tenth of a long one.
  Cadence logging;
  bool logging_first_step = false;
  /// By default, evaluation runs after each epoch. Unless it is "no", it also runs before the first
  /// step and after the last.
  Cadence eval;
  /// By default, a checkpoint is saved every ten minutes. Unless it is "no", one follows the last
  /// step.
  Cadence save;
  /// The number of checkpoints to keep besides the best; 0 keeps all. The default is 2 if they are
  /// saved by time, and otherwise 0.
  std::optional<int> save_total_limit;
  /// Ends with the adapter that was best on the held-out rows, and not with the last.
  bool load_best_model_at_end = false;
  /// Ends the run with the best adapter after this many evaluations without a new best. 0 is never.
  int early_stopping_patience = 0;
  /// This many held-out prompts are answered at each evaluation.
  int sample_answers = 2;
  /// The command that repeats the run. The model card quotes it, so it should hold no private path.
  /// This field is not a command-line option.
  std::string command;
  /// This callback receives each new entry of the log.
  std::function<void(const LogEntry&)> on_log;
};

/// How training spends its memory, in bytes.
struct TrainingMemory {
  /// Code, the tokenizer and the data.
  std::uint64_t program = 0;
  std::uint64_t weights = 0;
  /// The adapter's weights and gradients.
  std::uint64_t adapter = 0;
  /// The resident part of the optimizer's state.
  std::uint64_t optimizer = 0;
  std::uint64_t activations = 0;
  /// The KV cache and the forward pass that sample completions. They exist only between training
  /// passes, so the total counts the larger of this and `activations`.
  std::uint64_t rollouts = 0;
  /// In distillation, the teacher's weights and its forward pass.
  std::uint64_t teacher = 0;
  /// The peak of the whole process, loading included.
  std::uint64_t total = 0;
  Choice<std::uint64_t> budget;
  /// Max tokens in one micro-batch. A larger batch is split into several.
  int pass_tokens = 0;
  /// The layers that use activation checkpointing.
  int recomputed_layers = 0;
  /// On a GPU, all of the above is the card's, and this is the host's part.
  HostMemory host;
  Placement teacher_placement;

  bool fits() const { return total <= budget.value && host.fits(); }
};

struct TrainResult {
  std::int64_t steps = 0;
  /// The steps that were not applied, because their loss or gradient was not finite.
  std::int64_t skipped_steps = 0;
  /// The step of the adapter that was written: the last, or the best.
  std::int64_t adapter_step = 0;
  /// The last losses in `history`, up to `adapter_step`.
  double loss = 0;
  std::optional<double> eval_loss;
  /// The throughput of this call's steps, without evaluating and saving.
  double tokens_per_second = 0;
  double seconds = 0;
  std::vector<LogEntry> history;
  /// The last value of each metric up to `adapter_step`, under its name in trainer_state.json.
  Metrics metrics;
  /// Whether early stopping or the callback ended the run before its last step.
  bool stopped_early = false;
  /// With `metric`, the held-out scores of the written adapter and of its base.
  std::vector<Figure> task_metrics;
  std::vector<Figure> base_task_metrics;
  TrainingMemory memory;
  /// The address of the repository that the adapter was pushed to, or empty.
  std::string hub_url;
};

/// Trains an adapter and writes it to `output_dir`. After `request_interrupt()` it saves a
/// checkpoint and throws Interrupted.
TrainResult train_adapter(const std::string& model, const TrainOptions& options);
/// Trains an adapter on a loaded model, which is not modified. Its own loading options take the
/// place of those in `options`.
TrainResult train_adapter(Model& model, TrainOptions options);

/// Why a row was dropped or truncated.
struct RowNote {
  std::string file;
  /// The row's line number, counted from 1.
  std::int64_t row = 0;
  std::string reason;
};

struct TrainingPreview {
  /// The distribution of the examples' lengths, in tokens.
  struct Lengths {
    std::int64_t least = 0;
    std::int64_t median = 0;
    /// The 95th percentile.
    std::int64_t p95 = 0;
    std::int64_t most = 0;
  };
  struct Example {
    std::vector<TokenId> ids;
    /// The label is -100 where a token is not trained.
    std::vector<TokenId> labels;
    /// The text, with the trained tokens between ⟦ and ⟧.
    std::string text;
    /// "chosen", "rejected", "desirable", "undesirable" or a class, if the method has such labels.
    std::string label;
  };

  /// The rows, including dropped ones and excluding held-out ones.
  std::int64_t rows = 0;
  std::vector<RowNote> dropped;
  std::vector<RowNote> truncated;
  std::int64_t held_out_rows = 0;
  std::vector<RowNote> held_out_dropped;
  Lengths lengths;
  Lengths trained_lengths;
  /// The tokens in one epoch.
  std::int64_t tokens = 0;
  std::int64_t trained_tokens = 0;
  std::int64_t steps = 0;
  TrainingMemory memory;
  /// The time for the steps and evaluations, from a short timing of this machine.
  /// It is NaN for a GPU that is only assumed.
  double estimated_seconds = 0;
  std::vector<Example> examples;
};

/// Reports what `train_adapter` would do, with the first `examples` examples. It needs no weights.
TrainingPreview preview_training(const std::string& model, const TrainOptions& options,
                                 int examples);
TrainingPreview preview_training(Model& model, TrainOptions options, int examples);

struct RowEvalOptions : RowOptions, MetricOptions {
  /// Scores only the rows of `data` that the adapter's run held out. That run's row options take
  /// the place of the defaults.
  bool held_out = false;
  /// Also answers the rows' prompts, greedily. `metric` and `save_answers` imply it.
  bool generate = false;
  /// Unless empty, a file to write the answers and their scores to, as JSON Lines.
  std::string save_answers;
  bool overwrite = false;
  /// Whether an adapter's base is scored too. This field is not a command-line option.
  bool scores_base = true;
};

/// Counts of generated answers, by how they compare with those in the data.
struct AnswerScore {
  std::int64_t answers = 0;
  /// Matches ignore white space at the ends.
  std::int64_t exact_matches = 0;
  /// The rows where the data calls a tool; of these, the answers with a well-formed call; and of
  /// these, the answers with the same tools and arguments.
  std::int64_t calls_expected = 0;
  std::int64_t calls_made = 0;
  std::int64_t calls_right = 0;
  /// The answers with a call where the data has none.
  std::int64_t needless_calls = 0;
};

struct RowScore {
  /// The loss and the accuracy are NaN for rows that have only a prompt.
  double loss = 0;
  /// Token accuracy: the fraction of tokens that are the model's argmax.
  double accuracy = 0;
  std::vector<std::string> answers;
  AnswerScore score;
  /// The loss, the token accuracy and each metric, with their confidence intervals. A classifier or
  /// a reward model has the figure "accuracy" instead, and a reward model "margin" too.
  std::vector<Figure> figures;
  /// For a classifier: the macro F1 score, and the counts of rows as [label][prediction].
  std::optional<double> f1;
  std::vector<std::vector<std::int64_t>> confusion;
};

struct RowEvaluation : RowScore {
  /// The rows that were scored, without dropped ones.
  std::int64_t rows = 0;
  /// The tokens that count towards the training loss.
  std::int64_t tokens = 0;
  /// For an adapter, the score without it.
  std::optional<RowScore> base;
  /// For each of `answers`: the end of its prompt, and the answer in the data.
  std::vector<std::string> prompts;
  std::vector<std::string> references;
  ModelInfo model;
};

/// Computes the training loss on rows, without training.
RowEvaluation evaluate_rows(const std::string& model, const RowEvalOptions& options);
/// Computes the training loss of a loaded model, under its own loading options.
RowEvaluation evaluate_rows(Model& model, RowEvalOptions options);
/// Scores several models on the same rows, and gives each figure's difference from the first model.
/// Adapters of one base share its weights, and only one base is in memory at a time.
std::vector<RowEvaluation> compare_on_rows(const std::vector<std::string>& models,
                                           const RowEvalOptions& options);

struct TrainingSpeed {
  /// The throughput of each repetition.
  std::vector<double> tokens_per_second;
  /// These are as in BenchResult. They count the frozen matrices and the LM head, forward and
  /// backward.
  double operations_per_token = 0;
  double dot_operations_per_second = 0;
  std::vector<OperationShare> profile;
  TrainingMemory memory;
  ModelInfo model;
};

/// Times whole steps, each on `per_device_train_batch_size` rows of `max_length` random tokens.
TrainingSpeed bench_training(const std::string& model, const TrainOptions& options, int repetitions,
                             bool profile = false);

}  // namespace kbit
