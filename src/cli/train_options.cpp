#include "cli/train_options.h"

#include "base/strings.h"

namespace kbit::cli {
namespace {

Value strategy_of(Cadence& cadence) {
  return one_of("WHEN", "steps|epoch|no", cadence.strategy);
}

Value steps_of(Cadence& cadence) {
  return {Arity::one, "N", [&cadence](const Given& given) { cadence.steps = read_number(given); }};
}

Options reading_options(RowFormat& o) {
  return {
      {"prompt-field", text("NAME", o.prompt_field), "The column of the prompts, if it is unusual"},
      {"completion-field", text("NAME", o.completion_field), "That of the answers"},
      {"dataset-text-field", text("NAME", o.dataset_text_field), "That of plain text"},
      {"sample-by", text("line|paragraph", o.sample_by), "What a row of a text file is (line)"},
      {"data-encoding", text("NAME", o.data_encoding),
       "For files that are not UTF-8 and have no byte-order mark"},
      {"dataset-config", text("NAME", o.dataset_config), "The configuration of a hub data set"},
      {"dataset-train-split", text("WORD", o.dataset_train_split),
       "Picks a folder's files to train on by name (train)"},
      {"dataset-test-split", text("WORD", o.dataset_test_split),
       "And those to score (validation, or else test)"},
      {"max-bad-fraction", number(o.max_bad_fraction, 1),
       "Stop if a larger fraction of the rows is bad (0.01, or 4 rows)"},
  };
}

}  // namespace

Options row_options(RowOptions& o) {
  const auto length = [&o](const Given& given) {
    o.max_length = ascii_lower(given.text) == "none" ? kWholeRows : read_int(given, 2);
  };
  Options options{
      {"data",
       texts("FILE", o.data),
       "JSON Lines, JSON, CSV, TSV or text, gzipped or not; a folder; or - for standard input. "
       "With the Python package's data extra, also Parquet, Arrow and hub data sets",
       {"dataset-name"}},
      {"max-length",
       {Arity::one, "N", length, "none"},
       "A longer row loses its end; none allows the model's whole context (2048)",
       {"max-seq-length"}},
      {"assistant-only-loss", toggle(o.assistant_only_loss),
       "In chats, count only the assistant's tokens (on)"},
      {"completion-only-loss", toggle(o.completion_only_loss),
       "After a prompt, count only the completion (on)"},
      {"eos-token", text("TOKEN", o.eos_token), "The token that ends a row (the tokenizer's)"},
  };
  const Options reading = reading_options(o);
  options.insert(options.begin() + 1, reading.begin(), reading.end());
  return options;
}

Options add_calibration_options(Parser& parser, CalibrationOptions& o) {
  Options details = reading_options(o);
  details.insert(
      details.begin(),
      {{"calibration-tokens", integer(o.calibration_tokens, 1),
        fmt::format("The size of the sample that is drawn from it ({})", o.calibration_tokens)},
       {"max-length", integer(o.max_length, 2), "Longer texts are cut into windows (512)"}});
  Options all = details;
  all.insert(all.begin(),
             {"calibration-data", texts("FILE", o.calibration_data),
              "Plain text, or any training file. Weights are rounded so that the model changes "
              "least on such text"});
  parser.section("Calibration", all);
  return details;
}

void note_uncalibrated(const Parser& parser, const Options& for_calibration) {
  parser.note_unused("allow-special-tokens", "here");
  parser.note_unused(for_calibration, "without --calibration-data");
  parser.note_unused("max-memory", "without --calibration-data");
}

Options held_out_options(TrainOptions& o) {
  const auto data_seed = [&o](const Given& given) { o.data_seed = read_int(given, 0); };
  return {
      {"eval-data", texts("FILE", o.eval_data), "Rows to score but not train on"},
      {"eval-fraction", number(o.eval_fraction, 1),
       "Or about this fraction of the data, chosen by a hash of each row's prompt"},
      {"data-seed", {Arity::one, "N", data_seed}, "Seeds that choice, and nothing else (42)"},
      {"save-held-out", text("FILE", o.save_held_out),
       "Write the held-out rows there, as JSON Lines"},
      {"sample-answers", integer(o.sample_answers, 0),
       "Answer so many of their prompts at each evaluation (2)"},
      {"load-best-model-at-end", toggle(o.load_best_model_at_end),
       "End with the adapter that had the lowest held-out loss"},
      {"metric-for-best-model",
       {Arity::one, "", [](const Given& given) { read_choice(given, "eval_loss|loss"); }}},
  };
}

Options adapter_options(TrainOptions& o) {
  return {
      {"lora-r", integer(o.lora_r, 0), "The rank (16)"},
      {"lora-alpha", number(o.lora_alpha), "The update is scaled by alpha / rank (32)"},
      {"lora-dropout", number(o.lora_dropout, 1), "Dropout on the adapter's input (0)"},
      {"lora-target-modules", names(o.lora_target_modules),
       "Modules to adapt, such as q_proj (all-linear)"},
      {"lora-modules-to-save", names(o.lora_modules_to_save), "Modules to train in full"},
      {"lora-rank-pattern", text("JSON", o.lora_rank_pattern),
       R"(Other ranks for some modules, such as {"down_proj": 32})"},
      {"lora-alpha-pattern", text("JSON", o.lora_alpha_pattern), "Other alphas, likewise"},
      {"use-rslora", toggle(o.use_rslora), "Scale by alpha / sqrt(rank)"},
      {"use-dora", toggle(o.use_dora), "Train the length of each row apart from its direction"},
      {"use-peft", toggle(o.use_peft)},
  };
}

Options batch_options(TrainOptions& o, bool& is_sequential) {
  const auto seed = [&o](const Given& given) { o.seed = read_int(given, 0); };
  const auto sampling = [&is_sequential](const Given& given) {
    is_sequential = read_choice(given, "random|sequential") == "sequential";
  };
  return {
      {"per-device-train-batch-size", integer(o.per_device_train_batch_size, 1),
       "Rows in a batch, which is never padded (8)"},
      {"gradient-accumulation-steps", integer(o.gradient_accumulation_steps, 1),
       "Batches in a step (1)"},
      {"packing", toggle(o.packing),
       "Fill a batch with whole rows, up to its size times --max-length in tokens"},
      {"shuffle", toggle(o.shuffle), "Take the rows in a new order each epoch (on)"},
      {"shuffle-dataset", toggle(o.shuffle_dataset),
       "TRL's key; as there, turning it off does not stop that"},
      {"train-sampling-strategy", {Arity::one, "", sampling}},
      {"seed", {Arity::one, "N", seed}, "For the adapter's start, the order and dropout (42)"},
  };
}

Options optimizer_options(TrainOptions& o) {
  return {
      {"optim", text("NAME", o.optim),
       "adamw_torch (the default), adamw_8bit, lion_32bit, lion_8bit, ademamix, ademamix_8bit, "
       "paged_{adamw,lion,ademamix}_{32bit,8bit}, rmsprop_bnb, rmsprop_bnb_8bit, sgd or adagrad"},
      {"optim-args", text("KEY=X,...", o.optim_args), "Its own settings, such as beta3=0.999"},
      {"learning-rate", number(o.learning_rate), "The peak rate (2e-4; 5e-5 for Lion)"},
      {"weight-decay", number(o.weight_decay), "Not applied to norms and biases (0)"},
      {"adam-beta1", number(o.adam_beta1, 1), "For AdamW, AdEMAMix and Lion (0.9)"},
      {"adam-beta2", number(o.adam_beta2, 1), "Likewise (0.999)"},
      {"adam-epsilon", number(o.adam_epsilon), "For AdamW and AdEMAMix (1e-8)"},
      {"max-grad-norm", number(o.max_grad_norm), "Clip gradients to this length; 0 does not (1)"},
  };
}

Options schedule_options(TrainOptions& o) {
  const auto steps = [&o](const Given& given) {
    o.max_steps = read_int(given, -1);
    if (o.max_steps == 0) throw given.invalid("a number above 0, or -1 to go by epochs");
  };
  return {
      {"num-train-epochs", number(o.num_train_epochs), "Times to go through the data (1)"},
      {"max-steps", {Arity::one, "N", steps}, "Steps to take, in place of epochs"},
      {"lr-scheduler-type", text("NAME", o.lr_scheduler_type),
       "linear (the default), cosine, constant, or another of Trainer's"},
      {"lr-scheduler-kwargs", text("JSON", o.lr_scheduler_kwargs), "Its own settings"},
      {"warmup-steps", number(o.warmup_steps), "Below 1, a share of the run (0)"},
      {"warmup-ratio", number(o.warmup_ratio, 1), "The older name of that share"},
  };
}

Options training_memory_options(TrainOptions& o) {
  const auto recompute = [&o](const Given& given) { o.gradient_checkpointing = read_bool(given); };
  return {
      {"gradient-checkpointing",
       {Arity::toggle, "", recompute},
       "Recompute every layer in the backward pass, or none (as many as memory demands)",
       {"activation-checkpointing"}},
      {"data-parallel-size",
       integer(o.data_parallel_size, 1),
       "Copies of the model that divide the rows of each batch (1)",
       {"-dp"}},
  };
}

Options record_options(TrainOptions& o) {
  const auto resume = [&o](const Given& given) {
    const std::string word = ascii_lower(given.text);
    if (word != "false") o.resume_from_checkpoint = word == "true" ? "" : given.text;
  };
  const auto report = [&o](const Given& given) {
    o.report_to = read_choice(given, "tensorboard|none");
  };
  return {
      {"output-dir",
       text("DIR", o.output_dir),
       "The folder for the adapter and its checkpoints",
       {"-o"}},
      {"overwrite",
       toggle(o.overwrite),
       "Replace the run in that folder",
       {"overwrite-output-dir"}},
      {"resume-from-checkpoint",
       {Arity::optional, "[DIR]", resume},
       "Go on from the newest intact checkpoint, or from this one"},
      {"logging-steps", steps_of(o.logging),
       "Log every N steps; below 1, a share of the run (1, or 10 in a long run)"},
      {"eval-steps", steps_of(o.eval), "Score the held-out rows every N steps (every epoch)"},
      {"save-steps", steps_of(o.save), "Save a checkpoint every N steps (every ten minutes)"},
      {"save-total-limit", integer(o.save_total_limit, 0),
       "Keep the newest N checkpoints and the best (2; all with --save-steps)"},
      {"logging-strategy", strategy_of(o.logging), "steps, epoch or no"},
      {"eval-strategy", strategy_of(o.eval), "Likewise", {"evaluation-strategy"}},
      {"save-strategy", strategy_of(o.save), "Likewise"},
      {"logging-first-step", toggle(o.logging_first_step)},
      {"report-to",
       {Arity::several, "tensorboard", report},
       "Write events to the folder runs there"},
  };
}

Options other_trl_options() {
  Options options{
      {"lora-task-type", planned(Arity::one, "CAUSAL_LM")},
      {"lora-target-parameters", planned(Arity::several)},
      {"packing-strategy", planned(Arity::one, "bfd")},
      {"loss-type", planned(Arity::one, "nll")},
      {"label-smoothing-factor", planned(Arity::one, "0")},
      {"neftune-noise-alpha", planned(Arity::one)},
      {"batch-size", misnamed(Arity::one, "--per-device-train-batch-size")},
      {"epochs", misnamed(Arity::one, "--num-train-epochs")},
      {"lr", misnamed(Arity::one, "--learning-rate")},
      {"resume", misnamed(Arity::optional, "--resume-from-checkpoint")},
      {"do-train", planned(Arity::toggle, "true")},
  };
  for (const char* name : {"push-to-hub", "greater-is-better", "group-by-length", "save-only-model",
                           "dataloader-drop-last"}) {
    options.push_back({name, planned(Arity::toggle, "false")});
  }
  for (const char* name :
       {"per-device-eval-batch-size", "eval-accumulation-steps", "dataset-num-proc",
        "dataloader-num-workers", "gradient-checkpointing-kwargs", "pad-token",
        "pad-to-multiple-of", "run-name", "logging-dir", "log-level", "hub-model-id",
        "hub-strategy", "ddp-timeout"}) {
    options.push_back({name, no_effect(Arity::one)});
  }
  for (const char* name :
       {"do-eval", "eval-on-start", "eval-packing", "padding-free", "use-cpu", "tf32",
        "torch-compile", "use-liger-kernel", "dataloader-pin-memory", "remove-unused-columns",
        "ddp-find-unused-parameters", "disable-tqdm", "save-safetensors", "hub-private-repo"}) {
    options.push_back({name, no_effect(Arity::toggle)});
  }
  return options;
}

}  // namespace kbit::cli
