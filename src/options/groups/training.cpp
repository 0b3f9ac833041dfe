// The options of training. They have TRL's names wherever TRL has the option.
#include <memory>
#include <optional>
#include <string>

#include "base/strings.h"
#include "options/groups.h"
#include "options/methods.h"
#include "options/values.h"

namespace kbit::options {
namespace {

Value strategy_of(Cadence& cadence) {
  return one_of("steps|epoch|no", cadence.strategy, "WHEN");
}

/// Takes a count of steps, or below 1 a fraction of the run.
Value steps_of(double& steps) {
  Value value = number(steps);
  value.placeholder = "N";
  return value;
}

}  // namespace

Group training_output_group(TrainOptions& o) {
  const auto resume = [&o](const Given& given) {
    const std::string word = ascii_lower(given.text);
    if (word != "false") o.resume_from_checkpoint = word == "true" ? "" : given.text;
  };
  Group group{"Output and checkpoints"};
  group.add("output-dir", path("DIR", o.output_dir),
            "The folder for the adapter and its checkpoints; --dry-run needs none",
            {.aliases = {"-o"}, .required = true, .python_parameter = true});
  group.add("overwrite", flag(o.overwrite), "Replace the run in --output-dir",
            {.aliases = {"overwrite-output-dir"}});
  group.add("resume-from-checkpoint", {Type::path_or_flag, "[DIR]", resume},
            "Resume from the checkpoint DIR, or without DIR from the newest intact one",
            {.default_text = "off"});
  group.add("logging-strategy", strategy_of(o.logging), "When to log the loss: {}",
            {.default_text = "steps"});
  group.add("logging-steps", steps_of(o.logging.steps),
            "Log every N steps; below 1, a fraction of the run",
            {.default_text = "1, or 10 in a long run"});
  group.add("logging-first-step", flag(o.logging_first_step));
  group.add("eval-strategy", strategy_of(o.eval), "When to evaluate: {}",
            {.aliases = {"evaluation-strategy"}, .default_text = "epoch"});
  group.add("eval-steps", steps_of(o.eval.steps),
            "Evaluate every N steps; below 1, a fraction of the run",
            {.default_text = "every epoch"});
  group.add("save-strategy", strategy_of(o.save), "When to save a checkpoint: {}",
            {.default_text = "by time, every ten minutes"});
  group.add("save-steps", steps_of(o.save.steps),
            "Save a checkpoint every N steps; below 1, a fraction of the run",
            {.default_text = "every ten minutes"});
  group.add("save-total-limit", integer(o.save_total_limit, 0),
            "Keep the newest N checkpoints and the best one; 0 keeps all",
            {.default_text = "2, or all if they are saved by steps or epochs"});
  return group;
}

Group lora_group(TrainOptions& o) {
  Group group{"A new LoRA adapter"};
  group.add("lora-r", integer(o.lora_r, 0), "The LoRA rank", {.resume = Resume::by_effect});
  group.add("lora-alpha", number(o.lora_alpha),
            "The LoRA alpha: the update is scaled by alpha / rank", {.resume = Resume::by_effect});
  group.add("lora-dropout", number(o.lora_dropout, 0, 1),
            "The dropout probability on the adapter's input", {.resume = Resume::by_effect});
  group.add("lora-target-modules", names(o.lora_target_modules),
            "Modules to adapt, such as q_proj; default means those that PEFT adapts by default",
            {.default_text = "all-linear", .resume = Resume::must_match});
  group.add("lora-target-parameters", names(o.lora_target_parameters),
            "Stacked MoE experts or routers to adapt too, such as experts.down_proj",
            {.resume = Resume::must_match});
  group.add("lora-modules-to-save", names(o.lora_modules_to_save), "Modules to train in full",
            {.resume = Resume::must_match});
  group.add("lora-rank-pattern", json_object(o.lora_rank_pattern),
            R"(LoRA ranks for particular modules, such as {"down_proj": 32})",
            {.resume = Resume::must_match});
  group.add("lora-alpha-pattern", json_object(o.lora_alpha_pattern),
            R"(LoRA alphas for particular modules, such as {"down_proj": 64})",
            {.resume = Resume::must_match});
  group.add("use-rslora", flag(o.use_rslora),
            "Use rank-stabilized LoRA, which scales the update by alpha / sqrt(rank)",
            {.resume = Resume::must_match});
  group.add("use-dora", flag(o.use_dora),
            "Use DoRA, which trains each row's magnitude separately from its direction",
            {.resume = Resume::must_match});
  group.add("use-peft", flag(o.use_peft));
  group.add("r", misnamed("use --lora-r"));
  group.add("target-modules", misnamed("use --lora-target-modules", Type::names));
  return group;
}

Group embedding_group(TrainOptions& o) {
  Group group{"Embeddings"};
  group.add("train-untrained-tokens", flag(o.train_untrained_tokens),
            "Also train the embeddings of tokens in the data that the base model never learned");
  return group;
}

Group batch_group(TrainOptions& o) {
  const auto is_sequential = std::make_shared<bool>(false);
  const auto sampler = [is_sequential](const Given& given) {
    *is_sequential = read_choice(given, "random|sequential") == "sequential";
  };
  Group group{"Batches"};
  group.add("per-device-train-batch-size", integer(o.per_device_train_batch_size, 1),
            "Rows in each batch, which is never padded", {.resume = Resume::always_recorded});
  group.add("gradient-accumulation-steps", integer(o.gradient_accumulation_steps, 1),
            "Batches in each optimizer step", {.resume = Resume::always_recorded});
  group.add("packing", flag(o.packing),
            "Fill each batch with whole rows, up to the batch size times --max-length in tokens",
            {.resume = Resume::always_recorded, .methods = "sft"});
  group.add("shuffle", flag(o.shuffle), "Shuffle the rows anew in each epoch",
            {.resume = Resume::always_recorded});
  group.add("shuffle-dataset", flag(o.shuffle_dataset),
            "Shuffle the rows once more before training, as TRL does; --shuffle orders each epoch");
  group.add("train-sampling-strategy", {.store = sampler});
  group.add("seed", seed(o.seed),
            "The random seed for the adapter's initialization, shuffling and dropout",
            {.resume = Resume::always_recorded});
  group.finish = [is_sequential, &o] {
    // TRL shuffles KTO's rows once, and then reads them with its sequential sampler.
    if (*is_sequential && o.shuffle_dataset != true && o.method != "kto") o.shuffle = false;
  };
  return group;
}

Group optimizer_group(OptimizerOptions& o) {
  Group group{"Optimizer"};
  group.add(
      "optim", text("NAME", o.optim),
      "The optimizer: adamw_torch, adamw_8bit, lion_32bit, lion_8bit, ademamix, ademamix_8bit, "
      "paged_{adamw,lion,ademamix}_{32bit,8bit}, rmsprop_bnb, rmsprop_bnb_8bit, sgd or adagrad",
      {.resume = Resume::always_recorded});
  group.add("optim-args", text("KEY=X,...", o.optim_args),
            "Extra arguments for the optimizer, such as beta3=0.999",
            {.resume = Resume::by_effect});
  group.add(
      "learning-rate", number(o.learning_rate), "The peak learning rate",
      {.default_text =
           "2e-4, or 2e-5 for dpo and kto, 1e-5 for grpo and rloo; a quarter of that for Lion",
       .resume = Resume::always_recorded});
  group.add("loraplus-lr-ratio", number(o.loraplus_lr_ratio),
            "LoRA+: multiply the learning rate of the B matrices, and of vectors, by this ratio",
            {.resume = Resume::must_match});
  group.add("weight-decay", number(o.weight_decay),
            "The weight decay, which skips norms and biases", {.resume = Resume::always_recorded});
  group.add("adam-beta1", number(o.adam_beta1, 0, 1), "The beta1 of AdamW, AdEMAMix and Lion",
            {.default_text = "0.9", .resume = Resume::by_effect});
  group.add("adam-beta2", number(o.adam_beta2, 0, 1), "The beta2 of AdamW, AdEMAMix and Lion",
            {.default_text = "0.999", .resume = Resume::by_effect});
  group.add("adam-epsilon", number(o.adam_epsilon), "The epsilon of AdamW and AdEMAMix",
            {.default_text = "1e-8", .resume = Resume::by_effect});
  group.add("max-grad-norm", number(o.max_grad_norm),
            "Clip gradients to this norm; 0 turns clipping off",
            {.resume = Resume::always_recorded});
  return group;
}

Group lr_schedule_group(TrainOptions& o) {
  const auto max_steps = [](const Given& given) {
    const int steps = read_int(given, -1);
    if (steps == 0) throw given.invalid("a number above 0, or -1 to go by epochs");
    return steps;
  };
  Group group{"Length and learning rate schedule"};
  group.add("num-train-epochs", number(o.num_train_epochs), "Epochs to train for");
  group.add("max-steps", field(Type::integer, "N", o.max_steps, max_steps),
            "Optimizer steps to train for; -1 goes by --num-train-epochs");
  group.add("lr-scheduler-type", text("NAME", o.lr_scheduler_type),
            "The learning rate schedule: linear, cosine, constant or another of Trainer's",
            {.resume = Resume::always_recorded});
  group.add("lr-scheduler-kwargs", json_object(o.lr_scheduler_kwargs),
            "Extra arguments for the learning rate schedule", {.resume = Resume::must_match});
  group.add("warmup-steps", number(o.warmup_steps), "Warmup steps; below 1, a fraction of the run",
            {.resume = Resume::always_recorded});
  group.add("warmup-ratio", number(o.warmup_ratio, 0, 1),
            "The fraction of the run to warm up for, if --warmup-steps is 0",
            {.resume = Resume::by_effect});
  return group;
}

Group training_memory_group(TrainOptions& o) {
  Group group{"Memory and data parallelism"};
  group.add("gradient-checkpointing", flag(o.gradient_checkpointing),
            "Use activation checkpointing in every layer. With false, no layer uses it",
            {.aliases = {"activation-checkpointing"},
             .default_text = "in as many layers as memory demands"});
  group.add("data-parallel-size", integer(o.data_parallel_size, 1),
            "Replicas of the model, which divide the rows of each batch", {.aliases = {"-dp"}});
  return group;
}

Group other_trl_group(TrainOptions& o) {
  struct MixedPrecision {
    bool bf16 = true;
    bool fp16 = false;
  };
  /// These only restate what the method does, which is known once all options are stored.
  struct MethodClaims {
    std::optional<Given> task_type;
    std::optional<Given> greater_is_better;
  };
  const auto mixed = std::make_shared<MixedPrecision>();
  Group group;
  group.add("bf16", flag(mixed->bf16));
  group.add("fp16", flag(mixed->fp16));
  const auto stated = std::make_shared<MethodClaims>();
  group.add("lora-task-type", {.type = Type::any,
                               .store = [stated](const Given& given) { stated->task_type = given; },
                               .support = Support::refused});
  group.add("greater-is-better",
            {.type = Type::flag,
             .store = [stated](const Given& given) { stated->greater_is_better = given; },
             .support = Support::refused});
  group.add("packing-strategy", unsupported(Type::any, "bfd"));
  group.add("label-smoothing-factor", unsupported(Type::any, "0"));
  group.add("neftune-noise-alpha", unsupported(Type::any));
  group.add("do-train", unsupported(Type::flag, "true"));
  group.add("batch-size", misnamed("use --per-device-train-batch-size"));
  group.add("epochs", misnamed("use --num-train-epochs"));
  group.add("lr", misnamed("use --learning-rate"));
  group.add("resume", misnamed("use --resume-from-checkpoint", Type::path_or_flag));
  group.finish = [mixed, stated, &o] {
    if (stated->task_type) check_task_type(*stated->task_type, o);
    if (const std::optional<Given>& given = stated->greater_is_better)
      check_best_metric(*given, /*means_reward=*/read_bool(*given), o);
    // The compute type `auto` is kbit's mixed precision, so turning both flags off means float32.
    if (!mixed->bf16 && !mixed->fp16 && o.compute_dtype.empty() && o.quantization_config.empty())
      o.compute_dtype = "float32";
  };
  for (const char* name : {"group-by-length", "save-only-model", "dataloader-drop-last"}) {
    group.add(name, unsupported(Type::flag, "false"));
  }
  for (const char* name :
       {"per-device-eval-batch-size", "eval-accumulation-steps", "dataset-num-proc",
        "dataloader-num-workers", "gradient-checkpointing-kwargs", "pad-token",
        "pad-to-multiple-of", "logging-dir", "log-level", "hub-strategy", "ddp-timeout"}) {
    group.add(name, no_effect());
  }
  for (const char* name :
       {"do-eval", "eval-on-start", "eval-packing", "padding-free", "use-cpu", "tf32",
        "torch-compile", "use-liger-kernel", "dataloader-pin-memory", "remove-unused-columns",
        "ddp-find-unused-parameters", "disable-tqdm", "save-safetensors"}) {
    group.add(name, no_effect(Type::flag));
  }
  return group;
}

}  // namespace kbit::options
