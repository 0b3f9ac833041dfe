// LLaMA-Factory's config files, and the dataset_info.json that describes their data sets.
#include <algorithm>
#include <filesystem>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "cli/config/tools.h"

namespace kbit::cli::keys {
namespace llama_factory {
namespace {

bool is_pretraining(const Translation& t) {
  return t.file()["stage"].is("pt");
}

void read_stage(Translation& t) {
  const ConfigKey stage = t.file()["stage"];
  if (!stage.is_set() || t.is_typed("method")) return;
  if (stage.is("sft") || stage.is("pt")) return t.set("method", stage, "sft");
  if (stage.is("dpo") || stage.is("kto")) return t.set("method", stage, stage.text());
  if (stage.is("rm")) return t.set("method", stage, "reward");
  t.refuse(stage, "is a training method that kbit lacks", "it has sft, pt, rm, dpo and kto");
}

/// Returns the action of a key that only some stages read.
KeyAction in_methods(std::string_view methods, KeyAction action) {
  return [methods, read = std::move(action)](Translation& t, const ConfigKey& key) {
    methods.find(t.method()) != std::string_view::npos ? read(t, key) : t.ignore(key);
  };
}

void read_preference_loss(Translation& t, const ConfigKey& key) {
  if (key.is("hinge") || key.is("ipo") || t.is_typed("loss-type"))
    return t.set("loss-type", key, key.text());
  t.refuse(key, "is a loss that kbit lacks", "it has sigmoid, hinge and ipo");
}

void read_quantization_bits(Translation& t, const ConfigKey& key) {
  if (key.is("8")) return t.set("load-in-8bit", key, "true");
  if (!key.is("4")) {
    if (!t.is_typed("quant")) t.refuse(key, "is neither 4 nor 8", "give --quant nf4");
    return;
  }
  t.set("load-in-4bit", key, "true");
  t.set("bnb-4bit-quant-type", key, t.file()["quantization_type"].text("nf4"));
  t.set("double-quant", key, t.file()["double_quantization"].text("true"));
}

void read_quantization_method(Translation& t, const ConfigKey& key) {
  // Without a number of bits, the checkpoint itself is quantized by this method.
  if (!t.file()["quantization_bit"].is_set() || t.is_typed("quant")) return t.ignore(key);
  t.refuse(key, "is a way to quantize that kbit lacks", "give --quant nf4 or --quant int8");
}

void read_targets(Translation& t, const ConfigKey& key) {
  t.set_all("lora-target-modules", key,
            key.is("all") ? std::vector<std::string>{"all-linear"} : key.names());
}

void read_thinking(Translation& t, const ConfigKey& key) {
  t.set("chat-template-kwargs", key, Json{{"enable_thinking", key.is_on()}}.dump());
}

/// Reads the batch size or the accumulation steps. LLaMA-Factory's KTO takes a batch of one row,
/// since it pairs rows beforehand. kbit pairs those of a batch, so it makes the whole step one
/// batch.
void read_batch_shape(Translation& t, const ConfigKey& key) {
  const ConfigKey size = t.file()["per_device_train_batch_size"];
  const ConfigKey steps = t.file()["gradient_accumulation_steps"];
  if (t.method() != "kto" || !size.is("1") || !steps.is_set() || steps.is("1") ||
      t.is_typed("per-device-train-batch-size") || t.is_typed("gradient-accumulation-steps")) {
    return t.pass(key);
  }
  t.set(key.name, key, key.name == size.name ? steps.text() : "1");
  t.warn(
      fmt::format("KTO estimates the KL divergence within a batch, so the {} rows of each step "
                  "become one batch",
                  steps.text()));
}

KeyRules config_rules() {
  const KeyAction sharding =
      lacks("Megatron's kinds of parallelism",
            "leave it out; --data-parallel-size and --tensor-parallel-size use several devices");
  return {
      {"stage dataset eval_dataset dataset_dir max_samples quantization_type double_quantization",
       read_elsewhere},
      {"finetuning_type=lora", lacks("a kind of fine-tuning other than LoRA", "write lora")},
      {"do_train=true", always("trains")},
      {"adapter_name_or_path", continue_adapter},
      {"quantization_bit", read_quantization_bits},
      {"quantization_method=bnb", read_quantization_method},
      {"lora_rank", option("lora-r")},
      {"lora_target", read_targets},
      {"additional_target", option("lora-modules-to-save")},
      {"template",
       [](Translation& t, const ConfigKey& key) {
         is_pretraining(t) ? t.ignore(key) : use_own_chat_template(t, key);
       }},
      {"enable_thinking", read_thinking},
      {"default_system", option("system")},
      {"cutoff_len", option("max-length")},
      {"train_on_prompt", train_on_prompts},
      {"packing", in_methods("sft", same_name)},
      {"neat_packing", in_methods("sft", read_elsewhere)},
      {"per_device_train_batch_size gradient_accumulation_steps", read_batch_shape},
      {"val_size", read_held_out_size},
      {"disable_shuffling", sets("shuffle", "false")},
      {"disable_gradient_checkpointing", sets("gradient-checkpointing", "false")},
      {"early_stopping_steps", option("early-stopping-patience")},
      {"pref_beta", in_methods("dpo kto", option("beta"))},
      {"pref_loss=sigmoid", in_methods("dpo", read_preference_loss)},
      {"kto_chosen_weight", in_methods("kto", option("desirable-weight"))},
      {"kto_rejected_weight", in_methods("kto", option("undesirable-weight"))},

      {"pref_ftx=0 pref_bco_weight=0 dpo_label_smoothing=0 ld_alpha moe_aux_loss_coef=0 "
       "use_asft_loss use_dft_loss use_eaft_loss",
       lacks("that variant of the loss")},
      {"ref_model ref_model_adapters", lacks("a separate reference model")},
      {"pissa_init", lacks("PiSSA's initialization")},
      {"create_new_adapter", lacks("a new adapter on top of another",
                                   "merge the first into the model with `kbit merge`")},
      {"adapter_folder", lacks("adapters in subfolders", "give that folder with --adapter")},
      {"use_adam_mini use_apollo use_badam use_galore use_muon", lacks("that optimizer")},
      {"mixture_of_depths rope_scaling shift_attn train_from_scratch use_llama_pro",
       lacks("changing the model's architecture or weights on loading")},
      {"add_special_tokens add_tokens new_special_tokens_config resize_vocab",
       lacks("adding tokens")},
      {"freeze_language_model freeze_multi_modal_projector=true freeze_vision_tower=true",
       [](Translation& t, const ConfigKey& key) {
         if (key.is_on() || key.name != "freeze_language_model")
           t.refuse(key, "is not supported, since kbit trains the text model and nothing else");
       }},
      {"mask_history", lacks("training only the last answer",
                             "leave it out, and mark the other answers with `weight: 0`")},
      {"mix_strategy=concat", lacks("interleaving data sets")},
      {"streaming", lacks("streaming")},
      {"fp8", lacks("FP8 arithmetic in training")},
      {"tensor_model_parallel_size=1 pipeline_model_parallel_size=1 expert_model_parallel_size=1 "
       "context_parallel_size=1 hyper_parallel_cp_size=1 ray_num_workers=1",
       sharding},
      {"export_dir", lacks("exporting after training", "leave it out, and use `kbit merge`")},

      {"tokenized_path", differs("kbit reads the data sets, and keeps no tokenized copy")},
      {"tool_format preserve_thinking",
       differs("the model's chat template decides how tools and reasoning are written")},
      {"kt_weight_path kt_non_expert_weight_path kt_expert_checkpoint_path",
       differs("kbit takes all weights from the model")},
      {"kt_use_lora_experts", lacks("KTransformers' extra experts")},
      {"use_swanlab", differs("kbit reports only to tensorboard, mlflow, wandb and trackio")},
      {"hf_hub_token", differs("kbit takes the token from HF_TOKEN, or from `hf auth login`")},
      {"cache_dir", differs("kbit uses the hub cache, which HF_HOME moves")},

      // These belong to methods and optimizers that are refused by name.
      {"apollo_* asft_alpha badam_* buffer_size eaft_alpha export_* fp8_* freeze_* galore_* "
       "init_special_tokens interleave_probs module_dropout oft_* pissa_* ppo_* ref_model_* "
       "reward_model* simpo_gamma swanlab_*",
       ignored},
      // These are for generation, and for images, video and audio.
      {"audio_sampling_rate crop_to_patches do_sample eval_num_beams image_* infer_* "
       "length_penalty "
       "max_length max_new_tokens media_dir num_beams repetition_penalty sglang_* "
       "skip_special_tokens temperature top_k top_p use_audio_in_video video_* vllm_*",
       ignored},
      // Speed, memory, distribution and logs.
      {"compute_accuracy data_shared_file_system enable_liger_kernel enable_torch_profiler "
       "eval_on_each_dataset flash_attn ignore_pad_token_for_loss "
       "include_effective_tokens_per_second kt_* loraplus_lr_embedding master_addr master_port "
       "ms_hub_token offload_folder om_hub_token overwrite_cache plot_loss preprocessing_* "
       "print_param_status profile_modules profiler_* pure_bf16 quantization_device_map ray_* "
       "split_special_tokens upcast_* use_fast_tokenizer use_kt use_kv_cache use_reentrant_gc "
       "use_unsloth* use_v1_kernels",
       ignored},
      {"export_hf_on_finish hyper_parallel_args mixed_precision overlap_* recompute_* "
       "sequence_parallel use_distributed_optimizer use_hyper_parallel use_mca use_megatron_bridge "
       "use_packed_sequences",
       ignored},
  };
}

/// Says how to read the columns of an entry of dataset_info.json.
void read_columns(Translation& t, const ConfigSection& info, Json& source) {
  const ConfigSection columns(info["columns"]);
  t.apply(columns, {{"images videos audios",
                     lacks("image, video or audio input", "use a data set that has only text")},
                    {"*", read_elsewhere}});
  const std::string prompt = columns["prompt"].text("instruction");
  if (is_pretraining(t)) {
    source["dataset_text_field"] = prompt;
    return;
  }
  if (info["formatting"].text("alpaca") == "alpaca") {
    // An entry that names some columns has no query unless it names that too.
    const std::string query = columns["query"].text(info["columns"].is_set() ? "" : "input");
    std::string jinja = "{{ " + jinja_column(prompt) + " }}";
    if (!query.empty()) {
      jinja +=
          fmt::format(R"({{% if {0} | default('') %}}{{{{ "\n" }}}}{{{{ {0} }}}}{{% endif %}})",
                      jinja_column(query));
    }
    source["prompt_template"] = jinja;
    if (const std::string method = t.method(); method != "dpo" && method != "reward")
      source["completion_field"] = columns["response"].text("output");
  } else {
    source["rename_columns"][columns["messages"].text("conversations")] = "messages";
  }
  for (const std::string key : {"history", "system", "tools", "chosen", "rejected", "kto_tag"}) {
    if (const ConfigKey column = columns[key]; column.is_set()) {
      source["rename_columns"][column.text()] = key;
    } else if (std::ranges::none_of(columns.keys(),
                                    [&](const ConfigKey& other) { return other.is(key); })) {
      // LLaMA-Factory reads only the columns that the entry names, but kbit knows these by name.
      source["rename_columns"][key] = "undeclared " + key;
    }
  }
}

void rename_tags(Translation& t, const ConfigSection& info, Json& source) {
  const auto renames = [&](const char* option_key, const char* ours) -> KeyAction {
    return [&source, option_key, ours](Translation&, const ConfigKey& key) {
      if (key.text() != ours) source[option_key][key.text()] = ours;
    };
  };
  t.apply(ConfigSection(info["tags"]),
          {{"role_tag=from", renames("rename_message_keys", "role")},
           {"content_tag=value", renames("rename_message_keys", "content")},
           {"user_tag=human", renames("rename_roles", "user")},
           {"assistant_tag=gpt", renames("rename_roles", "assistant")},
           {"system_tag", renames("rename_roles", "system")},
           {"observation_tag=observation", renames("rename_roles", "tool")},
           {"function_tag", renames("rename_roles", "function_call")}});
}

Json source_of_entry(Translation& t, const ConfigKey& entry, const std::filesystem::path& folder) {
  const ConfigSection info(entry);
  Json source{{"split", "train"}};
  if (info["hf_hub_url"].is_set()) {
    source["path"] = info["hf_hub_url"].text();
  } else if (info["file_name"].is_set() &&
             !has_any_key(info, {"ms_hub_url", "om_hub_url", "script_url", "cloud_file_name"})) {
    source["path"] = (folder / info["file_name"].text()).string();
  } else {
    throw options::UsageError(entry.origin() + " is neither a file nor on the Hugging Face Hub",
                              "download it, and name it in file_name");
  }
  const auto copies = [&](const char* ours) -> KeyAction {
    return [&source, ours](Translation&, const ConfigKey& key) { source[ours] = key.text(); };
  };
  t.apply(info, {{"subset", copies("name")},
                 {"split", copies("split")},
                 {"num_samples",
                  [&](Translation&, const ConfigKey& key) {
                    source["max_samples"] = static_cast<int>(std::clamp(key.number(), 0.0, 1e9));
                  }},
                 {"folder", lacks("reading one folder of a hub data set",
                                  "download it, and name it in file_name")},
                 {"*", read_elsewhere}});
  read_columns(t, info, source);
  rename_tags(t, info, source);
  return source;
}

std::vector<Json> sources_of_names(Translation& t, const ConfigKey& names) {
  const std::string folder = t.file()["dataset_dir"].text("data");
  const std::filesystem::path info_file = std::filesystem::path(folder) / "dataset_info.json";
  const bool is_online = folder == "ONLINE";
  if (std::error_code absent; !is_online && !std::filesystem::exists(info_file, absent)) {
    throw options::UsageError(
        fmt::format("{} needs {}, which does not exist", names.describe(), info_file.string()),
        "name its folder in dataset_dir, or give the files with --data");
  }
  const ConfigSection info =
      is_online ? ConfigSection(ConfigKey{}) : ConfigSection::read(info_file.string());

  std::vector<Json> sources;
  for (const std::string& name : names.names()) {
    t.attempt([&] {
      if (!is_online && !info.has(name)) {
        throw options::UsageError(
            fmt::format("{} has {}, which {} lacks", names.origin(), name, info.file()),
            "describe it there, or give its file with --data");
      }
      Json source = is_online ? Json{{"path", name}} : source_of_entry(t, info[name], folder);
      // `max_samples` keeps the first rows of each data set.
      if (const ConfigKey most = t.file()["max_samples"]; most.is_set()) {
        if (source.contains("max_samples")) {
          source["max_samples"] =
              static_cast<int>(std::min(source.value("max_samples", 0.0), most.number()));
        } else {
          source["split"] = fmt::format("{}[:{}]", source.value("split", "train"), most.text());
        }
      }
      sources.push_back(std::move(source));
    });
  }
  return sources;
}

/// Applies `max_samples` to data that the command line gives in place of the file's.
void limit_typed_data(Translation& t, const ConfigKey& most) {
  if (!most.is_set() || !t.is_typed("data") || t.is_typed("max-samples")) return;
  t.set("max-samples", most, fmt::format("{:.0f}", std::clamp(most.number(), 0.0, 1e9)));
  t.warn("max_samples takes a seeded sample of the command line's data, and not its first rows");
}

void finish(Translation& t) {
  const ConfigSection& file = t.file();
  t.attempt([&] { set_datasets(t, file["dataset"], file["eval_dataset"], sources_of_names); });
  t.attempt([&] { limit_typed_data(t, file["max_samples"]); });
  if (t.method() == "sft" && !t.has("packing")) {
    if (file["neat_packing"].is_on() || is_pretraining(t)) t.set_default("packing", "true");
  }
  if (is_pretraining(t)) {
    t.warn(
        "LLaMA-Factory joins all texts and cuts them into rows, but kbit keeps each text "
        "apart, and only the start of a long one");
  }
  t.default_to_unquantized();
  if (!t.has("adapter")) {
    t.set_default("lora-r", "8");
    t.set_default("lora-alpha",
                  fmt::format("{}", 2 * to_number<double>(t.value("lora-r")).value_or(8)));
  }
  t.set_default("learning-rate", "5e-5");
  t.set_default("num-train-epochs", "3");
  check_loraplus(t, file["lora_target"].names());
}

}  // namespace
}  // namespace llama_factory

const Tool kLlamaFactory{
    .name = "LLaMA-Factory",
    .recognizes =
        [](const ConfigSection& file) {
          return has_any_key(file, {"stage", "finetuning_type", "template", "cutoff_len"});
        },
    .start = llama_factory::read_stage,
    .rules = [] { return joined({llama_factory::config_rules(), trainer_rules()}); },
    .finish = llama_factory::finish};

}  // namespace kbit::cli::keys
