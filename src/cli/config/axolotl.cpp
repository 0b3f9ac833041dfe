// Axolotl's config files.
#include <algorithm>
#include <array>
#include <cmath>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "cli/config/tools.h"

namespace kbit::cli::keys {
namespace axolotl {
namespace {

void read_method(Translation& t) {
  const ConfigKey rl = t.file()["rl"];
  if (t.is_typed("method")) return;
  if (const ConfigKey reward = t.file()["reward_model"]; reward.is_on())
    return t.set("method", reward, "reward");
  if (!rl.is_on()) return;
  if (rl.is("dpo") || rl.is("kto") || rl.is("grpo")) return t.set("method", rl, rl.text());
  if (rl.is("ipo")) {
    t.set("method", rl, "dpo");
    return t.set("loss-type", rl, "ipo");
  }
  t.refuse(rl, "is a training method that kbit lacks", "it has dpo, ipo, kto and grpo");
}

void read_adapter(Translation& t, const ConfigKey& key) {
  if (!key.is("lora") && !key.is("qlora"))
    t.refuse(key, "is a kind of adapter that kbit lacks", "write lora or qlora");
}

void read_bnb_settings(Translation& t, const ConfigKey& key) {
  t.apply(ConfigSection(key), {{"bnb_4bit_quant_type", same_name},
                               {"bnb_4bit_use_double_quant", read_elsewhere},
                               {"llm_int8_skip_modules", option("skip-modules")},
                               {"llm_int8_has_fp16_weight", lacks("16-bit copies of int8 weights")},
                               {"bnb_4bit_* llm_int8_threshold=6", ignored}});
}

void read_special_tokens(Translation& t, const ConfigKey& key) {
  t.apply(ConfigSection(key), {{"eos_token", same_name},
                               {"bos_token", differs("kbit uses the tokenizer's own BOS token")},
                               {"additional_special_tokens", lacks("adding tokens")},
                               {"pad_token unk_token", ignored}});
}

/// Accepts the plugins that only replace kernels or add a tracker.
void read_plugins(Translation& t, const ConfigKey& key) {
  for (const ConfigKey& plugin : key.items()) {
    const std::string name = plugin.text();
    const auto is_integration = [&](std::string_view part) {
      return name.starts_with(fmt::format("axolotl.integrations.{}.", part));
    };
    if (std::ranges::none_of(std::array{"cut_cross_entropy", "kernels", "liger", "swanlab"},
                             is_integration)) {
      t.refuse(plugin, fmt::format("is {}, which kbit cannot run", name));
    }
  }
}

/// Accepts the patterns that keep a multimodal model's towers frozen, as kbit always does.
void read_unfrozen_parameters(Translation& t, const ConfigKey& key) {
  const bool is_text_model = std::ranges::all_of(key.values, [](const std::string& pattern) {
    return pattern == "^model.language_model.*" || pattern == "^lm_head.*";
  });
  if (is_text_model) return differs("kbit trains only the adapter of the text model")(t, key);
  lacks("training chosen weights of the base", "use --lora-modules-to-save instead")(t, key);
}

void read_optimizer_arguments(Translation& t, const ConfigKey& key) {
  if (!key.text().starts_with('{')) return t.pass(key);
  std::vector<std::string> pairs;
  const ConfigSection arguments(key);
  for (const ConfigKey& argument : arguments.keys())
    pairs.push_back(argument.name + "=" + argument.text());
  t.set("optim-args", key, fmt::format("{}", fmt::join(pairs, ",")));
}

void read_packing(Translation& t, const ConfigKey& key) {
  if (t.method() == "sft") return t.set("packing", key, key.text());
  t.ignore(key);
}

void read_trl_section(Translation& t, const ConfigKey& key) {
  const std::string method = t.method();
  if (method != "grpo") return t.apply(ConfigSection(key), {{"beta", same_name}, {"*", ignored}});
  t.apply(ConfigSection(key),
          joined({{{"beta chat_template_kwargs epsilon epsilon_high generation_batch_size "
                    "importance_sampling_level loss_type "
                    "mask_truncated_completions max_completion_length min_p "
                    "multi_objective_aggregation num_generations "
                    "num_iterations repetition_penalty reward_funcs reward_weights scale_rewards "
                    "temperature top_k top_p "
                    "use_bias_correction_kl",
                    same_name},
                   {"rollout_func", lacks("rollouts by a Python function")},
                   {"vllm_guided_decoding_regex", lacks("constrained rollouts")},
                   {"replay_buffer_size=0 reroll_start_fraction=1", lacks("replaying old groups")},
                   {"async_prefetch prefetch_depth replay_* reroll_* reward_num_workers "
                    "skip_zero_advantage_batches streaming_* use_data_producer use_liger_loss",
                    ignored}},
                  kTrl.rules()}));
}

KeyRules model_rules() {
  return {
      {"base_model", option("model")},
      {"revision_of_model", option("revision")},
      {"base_model_config tokenizer_config",
       [](Translation& t, const ConfigKey& key) {
         if (key.text() != t.file()["base_model"].text())
           lacks("a config or a tokenizer from another model")(t, key);
       }},
      {"bnb_config_kwargs", read_bnb_settings},
      {"load_in_8bit", sets("load-in-8bit", "true")},
      {"bf16 fp16 bfloat16 float16 float32 load_in_4bit", read_elsewhere},
      {"special_tokens", read_special_tokens},
      {"chat_template", read_axolotl_chat_template},
      {"chat_template_jinja", option("chat-template")},
      {"default_system_message", option("system")},
      {"fix_untrained_tokens", sets("train-untrained-tokens", "true")},
      {"tokens added_tokens_overrides", lacks("adding or renaming tokens")},
      {"overrides_of_model_config overrides_of_model_kwargs model_config model_kwargs rope_scaling "
       "reinit_weights scaling_softmax shrink_embeddings use_onebitllms use_pose",
       lacks("changing the model's architecture or weights on loading")},
      {"qat quantization fp8 nvfp4_merge_aware_start_step", lacks("quantization-aware training")},
      {"nvfp4_merge_aware",
       differs("kbit trains against the base as it is; `kbit merge` reports what a merge keeps")},
      {"processor_type processor_kwargs image_size role_boundaries", lacks("image or audio input")},
      {"plugins", read_plugins},
      // The checkpoint tells kbit all this.
      {"cls_model_config gptq gptq_* is_* model_quantization_config* model_type type_of_model "
       "tokenizer_legacy tokenizer_type tokenizer_use_* eot_tokens",
       ignored},
      {"embeddings_skip_upcast freeze_mm_modules hf_use_auth_token image_resize_algorithm "
       "mean_resizing_embeddings pose_* resize_token_embeddings_to_32x scaling_softmax_* "
       "tokenizer_save_jinja_files",
       ignored},
  };
}

KeyRules adapter_rules() {
  return {
      {"adapter", read_adapter},
      {"lora_model_dir", continue_adapter},
      {"lora_target_modules lora_target_linear", read_elsewhere},
      {"peft_use_dora", option("use-dora")},
      {"peft_use_rslora", option("use-rslora")},
      {"unfrozen_parameters", read_unfrozen_parameters},
      {"peft peft_init_lora_weights=true", lacks("an initialization such as LoftQ or PiSSA")},
      {"relora relora_steps jagged_restart_steps", lacks("ReLoRA's restarts")},
      {"lora_exclude_modules peft_layers_to_transform",
       lacks("that way to choose modules", "give a regular expression in lora_target_modules")},
      {"peft_layer_replication", lacks("replicated layers")},
      {"peft_trainable_token_indices",
       lacks("a list of tokens to train", "leave it out; kbit finds untrained tokens by itself")},
      {"peft_ensure_weight_tying", lacks("tied copies of saved modules")},
      {"lisa_n_layers lisa_step_interval", lacks("LISA")},
      {"merge_lora", lacks("merging after training", "leave it out, and use `kbit merge`")},
      {"jagged_restart_* lisa_layers_attribute lora_fan_in_fan_out lora_on_cpu "
       "loraplus_lr_embedding merge_method peft_autocast_adapter_dtype peft_layers_pattern "
       "relora_*",
       ignored},
  };
}

KeyRules training_rules() {
  return {
      {"datasets test_datasets dataset_prepared_path rl reward_model batch_size evals_per_epoch "
       "saves_per_epoch cosine_min_lr_ratio",
       read_elsewhere},
      {"val_set_size", read_held_out_size},
      {"sequence_len", option("max-length")},
      {"train_on_inputs", train_on_prompts},
      {"sample_packing", read_packing},
      {"curriculum_sampling", sets("shuffle", "false")},
      {"micro_batch_size", option("per-device-train-batch-size")},
      {"num_epochs", option("num-train-epochs")},
      {"optimizer", read_optimizer},
      {"lr_scheduler",
       [](Translation& t, const ConfigKey& key) {
         if (!key.is("cosine") || !t.file()["cosine_min_lr_ratio"].is_set()) read_scheduler(t, key);
       }},
      {"optim_args", read_optimizer_arguments},
      {"gradient_checkpointing",
       [](Translation& t, const ConfigKey& key) {
         t.set("gradient-checkpointing", key, key.is_on() ? "true" : "false");
       }},
      {"auto_resume_from_checkpoints",
       [](Translation& t, const ConfigKey& key) {
         if (!t.file()["resume_from_checkpoint"].is_set())
           sets("resume-from-checkpoint", "true")(t, key);
       }},
      {"rl_beta dpo_beta", option("beta")},
      {"dpo_loss_type", option("loss-type")},
      {"dpo_loss_weights", option("loss-weights")},
      {"dpo_label_smoothing", option("label-smoothing")},
      {"kto_desirable_weight", option("desirable-weight")},
      {"kto_undesirable_weight", option("undesirable-weight")},
      {"trl", read_trl_section},
      {"dpo_use_weighting dpo_norm_loss rpo_alpha use_eaft liger_use_token_scaling",
       lacks("that variant of the loss")},
      {"process_reward_model", lacks("process reward models")},
      {"trainer_cls", lacks("a trainer written in Python")},
      {"pretraining_dataset streaming", lacks("streaming", "give the data as files, with --data")},
      {"dataset_shard_num min_sample_len skip_prepare_dataset", lacks("that way to select rows")},
      {"embedding_lr embedding_lr_scale lr_groups", lacks("learning rates for single modules")},
      {"cosine_constant_lr_ratio lr_quadratic_warmup", lacks("that shape of the schedule")},
      {"noisy_embedding_alpha", lacks("NEFTune's noise")},
      {"adam_beta3", [](Translation& t,
                        const ConfigKey& key) { t.set("optim-args", key, "beta3=" + key.text()); }},
      {"context_parallel_size=1 sequence_parallel_degree=1 dp_shard_size=1 expert_parallel_size=1 "
       "use_ray",
       lacks("that kind of parallelism",
             "leave it out; --data-parallel-size and --tensor-parallel-size use several devices")},
      {"dp_replicate_size=1", lacks("batches that grow with the replicas",
                                    "use --data-parallel-size instead, and a larger batch")},
      {"loss_watchdog_threshold", differs("kbit stops only if the loss is not finite")},
      // These belong to methods and optimizers that are refused by name.
      {"adam_epsilon2 cpo_alpha dion_* eaft_* ebft lr_div_factor orpo_alpha qgalore_* simpo_gamma",
       ignored},
      // Axolotl's examples have these keys, but Axolotl does not read them.
      {"adam_eps max_packed_sequence_len strict test_value", ignored},
      {"dataset_keep_in_memory dataset_processes dataset_shard_idx eval_batch_size "
       "eval_sample_packing eval_sequence_len loss_watchdog_patience max_prompt_len "
       "multipack_real_batches num_dataset_shards_to_save num_labels=1 pad_to_sequence_len "
       "precompute_ref_log_probs preprocess_iterable pretrain_multipack_* "
       "pretraining_sample_concatenation sample_packing_* shuffle_before_merging_datasets "
       "shuffle_merged_datasets streaming_multipack_buffer_size total_num_tokens "
       "total_supervised_tokens",
       ignored},
  };
}

KeyRules reporting_rules() {
  return {
      {"use_tensorboard use_wandb use_mlflow use_trackio wandb_project wandb_name "
       "mlflow_experiment_name mlflow_run_name trackio_project_name trackio_run_name",
       read_elsewhere},
      {"wandb_entity", variable("WANDB_ENTITY")},
      {"wandb_mode", variable("WANDB_MODE")},
      {"wandb_run_id", variable("WANDB_RUN_ID")},
      {"mlflow_tracking_uri", variable("MLFLOW_TRACKING_URI")},
      {"use_comet comet_project_name use_swanlab use_otel_metrics",
       differs("kbit reports only to tensorboard, mlflow, wandb and trackio")},
      {"wandb_log_model hf_mlflow_log_artifacts push_dataset_to_hub",
       differs("kbit uploads only the finished adapter, with --push-to-hub")},
      {"do_bench_eval do_causal_lm_eval", differs("use --metric, or `kbit eval`, for such scores")},
      {"bench_* comet_* dynamic_checkpoint eval_causal_lm_metrics eval_max_new_tokens "
       "eval_table_size generate_samples generation_* gradio_* include_tkps num_generation_samples "
       "otel_* profiler_* save_first_step swanlab_* wandb_watch",
       ignored},
  };
}

/// Kernels, memory and devices, which kbit chooses by itself.
KeyRules speed_rules() {
  return {
      {"batch_flattening chunked_cross_entropy* cut_cross_entropy ddp deepcompile "
       "dpo_padding_free dpo_use_liger_kernel dsv4_* eager_attention "
       "experimental_skip_move_to_device expert_backend experts_implementation flash_* flex_* "
       "fp32_norm* fp8_* fsdp_final_state_dict_type fsdp_version fused_attn_kernel gc_* gemma4_* "
       "gpu_memory_limit heads_k_stride large_head_attention layer_offloading liger_* "
       "llama4_linearized_experts lora_embedding_kernel lora_mlp_kernel lora_o_kernel "
       "lora_qkv_kernel max_memory moe_* nonexpert_quantization qlora_sharded_model_loading "
       "quantize_moe_experts ray_* resources_per_worker ring_attn_func sage_attention "
       "sdp_attention sdpa_varlen selective_checkpointing tf32 tiled_mlp* torch_dtype "
       "torchdistx_path use_dsv4_kernels use_glm_dsa_kernels use_kernels use_scattermoe "
       "use_sonicmoe vllm world_size xformers_attention device device_map",
       ignored}};
}

void set_precision(Translation& t) {
  const ConfigSection& file = t.file();
  if (const ConfigKey four_bits = file["load_in_4bit"]; four_bits.is_on()) {
    t.set("load-in-4bit", four_bits, "true");
    const ConfigKey nested = ConfigSection(file["bnb_config_kwargs"])["bnb_4bit_use_double_quant"];
    if (!t.has("double-quant"))
      t.set("double-quant", nested.is_set() ? nested : four_bits, nested.text("true"));
  }
  t.default_to_unquantized();
  // As in transformers, the arithmetic is float32 only if no 16-bit type is on.
  const bool is_mixed = !file["bf16"].is("false") || file["fp16"].is_on() ||
                        file["bfloat16"].is_on() || file["float16"].is_on();
  if (!is_mixed) t.set("bf16", file["bf16"], "false");
}

void set_lora(Translation& t) {
  const ConfigSection& file = t.file();
  if (!file["adapter"].is_set()) {
    throw options::UsageError(
        file.file() + " has no adapter, so it asks for full fine-tuning, which kbit lacks",
        "add `adapter: lora`, and a learning rate for LoRA, such as 2e-4");
  }
  const ConfigKey targets = file["lora_target_modules"];
  if (const ConfigKey all = file["lora_target_linear"]; all.is_on()) {
    // Axolotl adds the listed modules to the linear layers, which include all others but these.
    for (const std::string& name : targets.values) {
      if ((name == "lm_head" || name.starts_with("embed")) && !t.is_typed("lora-target-modules"))
        t.refuse(targets, "adds " + name + " to all linear layers", "list every module instead");
    }
    t.set("lora-target-modules", all, "all-linear");
  } else if (targets.is_set()) {
    t.set_all("lora-target-modules", targets, targets.values);
  }
  t.set_default("lora-target-modules", "default");
  check_loraplus(t, targets.values);
  check_loraplus(t, file["lora_modules_to_save"].values);
}

void set_batches(Translation& t) {
  const ConfigSection& file = t.file();
  t.set_default("per-device-train-batch-size", "1");
  if (const ConfigKey total = file["batch_size"];
      total.is_set() && !t.has("gradient-accumulation-steps")) {
    const double steps = std::floor(total.number() / file["micro_batch_size"].number(1));
    t.set("gradient-accumulation-steps", total, fmt::format("{}", steps));
  }
  if (t.method() == "grpo") return;
  t.set_default("max-length", "512");
  t.set_default("excess-length-strategy", "drop");
}

void set_schedule(Translation& t) {
  if (const ConfigKey floor = t.file()["cosine_min_lr_ratio"]; floor.is_set()) {
    if (!t.is_typed("lr-scheduler-type") && t.file()["lr_scheduler"].text("cosine") == "cosine") {
      t.set("lr-scheduler-type", floor, "cosine_with_min_lr");
      t.set("lr-scheduler-kwargs", floor, Json{{"min_lr_rate", floor.number()}}.dump());
    } else {
      t.ignore(floor);
    }
  }
  t.set_default("lr-scheduler-type", "cosine");
  if (!t.has("warmup-steps")) t.set_default("warmup-ratio", "0.03");
}

/// `kind` is "eval" or "save".
void set_cadence(Translation& t, const std::string& kind, const ConfigKey& per_epoch) {
  if (per_epoch.number() <= 0 || t.has(kind + "-steps") || t.has(kind + "-strategy")) return;
  if (per_epoch.number() == 1) return t.set(kind + "-strategy", per_epoch, "epoch");
  const double epochs = to_number<double>(t.value("num-train-epochs", "1")).value_or(1);
  const double fraction = 1 / (per_epoch.number() * epochs);
  if (fraction < 1) t.set(kind + "-steps", per_epoch, fmt::format("{}", fraction));
}

void set_trackers(Translation& t) {
  struct Tracker {
    const char* name;
    const char* project;
    const char* run;
  };
  const ConfigSection& file = t.file();
  for (const auto& [name, project, run] :
       {Tracker{"tensorboard", "", ""}, Tracker{"wandb", "wandb_project", "wandb_name"},
        Tracker{"mlflow", "mlflow_experiment_name", "mlflow_run_name"},
        Tracker{"trackio", "trackio_project_name", "trackio_run_name"}}) {
    const ConfigKey use = file[fmt::format("use_{}", name)];
    // Naming a project turns its tracker on.
    if (!use.is_on() && !file[project].is_set()) continue;
    t.set("report-to", use.is_on() ? use : file[project], name);
    if (!t.has("project")) t.set_all("project", file[project], file[project].values);
    if (!t.has("run-name")) t.set_all("run-name", file[run], file[run].values);
  }
}

void finish(Translation& t) {
  for (const auto step :
       {read_axolotl_datasets, set_precision, set_lora, set_batches, set_schedule, set_trackers}) {
    t.attempt([&] { step(t); });
  }
  if (t.has("eval-fraction") || t.has("eval-data"))
    set_cadence(t, "eval", t.file()["evals_per_epoch"]);
  set_cadence(t, "save", t.file()["saves_per_epoch"]);
  t.set_default("save-total-limit", "4");
  t.set_default("output-dir", "model-out");
}

}  // namespace
}  // namespace axolotl

const Tool kAxolotl{.name = "Axolotl",
                    .recognizes =
                        [](const ConfigSection& file) {
                          return has_any_key(file,
                                             {"base_model", "micro_batch_size", "sequence_len"});
                        },
                    .start = axolotl::read_method,
                    .rules =
                        [] {
                          return joined({axolotl::model_rules(), axolotl::adapter_rules(),
                                         axolotl::training_rules(), axolotl::reporting_rules(),
                                         axolotl::speed_rules(), trainer_rules()});
                        },
                    .finish = axolotl::finish};

}  // namespace kbit::cli::keys
