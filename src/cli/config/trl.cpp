// The config files of TRL's command line. Most of their keys are kbit's options already.
#include <nlohmann/json.hpp>

#include "cli/config/tools.h"

namespace kbit::cli::keys {
namespace trl {
namespace {

std::vector<Json> sources_of_mixture(Translation& t, const ConfigKey& list) {
  std::vector<Json> all;
  for (const ConfigKey& entry : list.items()) {
    if (!entry.text().starts_with('{')) {
      all.emplace_back(entry.text());
      continue;
    }
    // The other keys are those of kbit's own entries.
    const ConfigSection dataset(entry);
    t.apply(dataset, {{"fraction", lacks("shares of a mixture",
                                         "give each data set a `weight` or `max_samples` instead")},
                      {"columns", differs("kbit finds the columns that it needs by their names")},
                      {"*", read_elsewhere}});
    Json source = entry.object();
    for (const char* key : {"fraction", "columns", "data_files", "data_dir"}) source.erase(key);
    for (Json& part : sources_of_files(t, dataset, source)) all.push_back(std::move(part));
  }
  return all;
}

void read_datasets(Translation& t, const ConfigKey& key) {
  set_datasets(t, key, {}, sources_of_mixture);
}

void read_environment(Translation& t, const ConfigKey& key) {
  const ConfigSection variables(key);
  for (const ConfigKey& name : variables.keys()) t.set_variable(name.name, name);
}

/// Reads the arguments of `from_pretrained`.
void read_loading_arguments(Translation& t, const ConfigKey& key) {
  t.apply(
      ConfigSection(key),
      {{"dtype torch_dtype revision quantization_config", same_name},
       {"attn_implementation device_map low_cpu_mem_usage trust_remote_code use_cache", ignored}});
}

void read_teacher_arguments(Translation& t, const ConfigKey& key) {
  t.apply(ConfigSection(key),
          {{"revision", option("teacher-model-revision")},
           {"quantization_config",
            lacks("that way to quantize a teacher", "use --teacher-quant instead")},
           {"attn_implementation device_map dtype low_cpu_mem_usage torch_dtype trust_remote_code "
            "use_cache",
            ignored}});
}

KeyRules config_rules() {
  return {
      {"datasets", read_datasets},
      {"test_split_size", read_held_out_size},
      {"env", read_environment},
      {"model_init_kwargs", read_loading_arguments},
      {"teacher_model_init_kwargs", read_teacher_arguments},
      // TRL's chunked loss has the same value as its plain one.
      {"loss_type=chunked_nll", same_name},

      {"streaming dataset_streaming", lacks("streaming")},
      {"dataset_kwargs", lacks("TRL's own preparation of rows")},
      {"truncation_mode=keep_start", always("keeps the start of a long row")},
      {"router_aux_loss_coef=0", lacks("an auxiliary loss for MoE routers")},
      {"sync_ref_model", lacks("a reference model that follows the policy")},
      {"ld_alpha use_weighting f_divergence_type=reverse_kl top_entropy_quantile=1 entropy_coef=0 "
       "use_adaptive_entropy off_policy_mask_threshold rpo_alpha",
       lacks("that variant of the loss")},
      {"generation_kwargs vllm_structured_outputs_regex vllm_guided_decoding_regex",
       lacks("those settings for rollouts")},
      {"max_prompt_length", differs("kbit never truncates a prompt by itself")},
      {"log_completions_hub_repo", differs("kbit shows completions only on the terminal")},

      // These belong to losses that are refused by name.
      {"discopop_tau entropy_coef_* entropy_target f_alpha_divergence_coef "
       "max_tool_calling_iterations ref_model_* sapo_* vespo_*",
       ignored},
      // kbit generates with its own engine, from the weights that it trains.
      {"cache_implementation ds3_gather_for_generation transformers_continuous_batching_config "
       "use_transformers_* use_vllm vllm_*",
       ignored},
      {"bnb_4bit_quant_storage cast_lm_head_to_fp32 ignore_bias_buffers log_completions "
       "log_multimodal num_completions_to_print "
       "log_unique_prompts precompute_ref_* use_liger_loss",
       ignored},
  };
}

void finish(Translation& t) {
  const std::string method = t.method();
  t.default_to_unquantized();
  t.set_default("num-train-epochs", "3");
  const bool generates = method == "grpo" || method == "rloo" || method == "distill";
  if (!generates && !t.file().has("max_length")) t.set_default("max-length", "1024");
  if (method == "sft") t.set_default("assistant-only-loss", "false");

  if (!t.has("use-peft")) {
    // TRL's learning rate is then meant for all the weights, so kbit's defaults for LoRA stay.
    return t.warn(
        fmt::format("{} lacks `use_peft: true`, so TRL would train all weights; kbit "
                    "trains a LoRA adapter",
                    t.file().file()));
  }
  const bool has_head = method == "reward" || method == "classify";
  t.set_default("learning-rate", method == "sft" ? "2e-5" : has_head ? "1e-4" : "1e-6");
  if (t.has("adapter")) return;
  t.set_default("lora-dropout", "0.05");
  t.set_default("lora-target-modules", "default");
}

}  // namespace
}  // namespace trl

const Tool kTrl{.name = "TRL",
                .recognizes =
                    [](const ConfigSection& file) {
                      return has_any_key(file,
                                         {"model_name_or_path", "dataset_name", "use_peft"}) &&
                             !has_any_key(file, {"model", "data"});
                    },
                .rules = [] { return joined({trl::config_rules(), trainer_rules()}); },
                .finish = trl::finish};

}  // namespace kbit::cli::keys
