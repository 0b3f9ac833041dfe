// What the three tools have in common: transformers' TrainingArguments, and the shape of data sets.
#include <algorithm>
#include <filesystem>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "cli/config/tools.h"
#include "options/optimizer_names.h"

namespace kbit::cli::keys {
namespace {

void read_trackers(Translation& t, const ConfigKey& key) {
  for (const std::string& name : key.names()) {
    const auto is_any = [&](std::initializer_list<std::string_view> names) {
      return std::ranges::count(names, name) > 0;
    };
    if (is_any({"all", "azure_ml", "clearml", "codecarbon", "comet_ml", "dagshub", "dvclive",
                "flyte", "neptune", "swanlab"})) {
      t.warn(
          fmt::format("{} has {}, which is left out: kbit reports only to tensorboard, mlflow, "
                      "wandb and trackio",
                      key.origin(), name));
    } else {
      t.set("report-to", key, name);
    }
  }
}

/// Returns an entry of `--datasets` without the keys that select its rows.
Json column_options_of(Json source) {
  for (const char* key : {"path", "split", "name", "max_samples", "weight"}) source.erase(key);
  return source;
}

}  // namespace

KeyRules trainer_rules() {
  return {
      {"optim", read_optimizer},
      {"lr_scheduler_type", read_scheduler},
      {"report_to", read_trackers},
      // transformers' default of false leaves the choice to the script, and the tools' scripts
      // train.
      {"do_train=false", same_name},
      {"do_predict predict_with_generate",
       lacks("predictions from a training run", "leave it out, and use `kbit run --data`")},
      {"deepspeed fsdp fsdp_config parallelism_config",
       lacks("sharded training with DeepSpeed or FSDP",
             "leave it out; --data-parallel-size and --tensor-parallel-size use several devices")},
      {"optim_target_modules", lacks("a low-rank optimizer such as GaLore")},
      {"ignore_data_skip", lacks("resuming from the start of the data")},
      {"group_by_length", differs("kbit never pads, so it does not sort rows by length")},
      {"auto_find_batch_size",
       differs("kbit keeps the batch size, and splits a batch that does not fit")},
      {"eval_delay=0", differs("kbit evaluates from the start")},
      {"save_only_model", differs("kbit's checkpoints always hold the optimizer's state")},
      {"hub_token", differs("kbit takes the token from HF_TOKEN, or from `hf auth login`")},
      {"hub_revision=main", lacks("pushing to a branch")},
      {"trackio_space_id trackio_bucket_id trackio_static_space_id",
       differs("kbit keeps Trackio's records on this machine")},
      {"project=huggingface", same_name},
      // Speed, memory and distribution.
      {"accelerator_config activation_checkpointing_kwargs activation_offloading "
       "average_tokens_across_devices=true bf16_full_eval dataloader_* ddp_* fp16_full_eval "
       "full_determinism liger_kernel_config local_rank=-1 torch_compile* torch_empty_cache_steps "
       "use_cache",
       ignored},
      // Logs, evaluation and checkpoints.
      {"batch_eval_metrics debug enable_jit_checkpoint eval_do_concat_batches=true "
       "eval_use_gather_object hub_always_push include_for_metrics include_num_input_tokens_seen "
       "include_tokens_per_second label_names length_column_name=length log_level_replica=warning "
       "log_on_each_node=true logging_nan_inf_filter=true prediction_loss_only "
       "restore_callback_states_from_checkpoint save_on_each_node skip_memory_metrics=true",
       ignored},
  };
}

void read_optimizer(Translation& t, const ConfigKey& key) {
  if (t.is_typed("optim")) return;
  std::string name = key.text();
  if (name == "adamw_hf" || name == "adamw_apex_fused") name = "adamw_torch";
  if (name == "adamw_torch_8bit") name = "adamw_8bit";
  if (name == "adamw_torch_4bit") {
    name = "adamw_8bit";
    t.warn(key.describe() + " becomes adamw_8bit, since kbit has no 4-bit optimizer state");
  }
  if (std::ranges::count(options::kOptimizerNames, name) > 0) return t.set("optim", key, name);
  const std::vector<std::string> names(options::kOptimizerNames.begin(),
                                       options::kOptimizerNames.end());
  t.refuse(key, "is an optimizer that kbit lacks",
           "give another, as in --optim " + nearest(name, names).value_or("adamw_torch"));
}

void read_scheduler(Translation& t, const ConfigKey& key) {
  for (const char* missing : {"reduce_lr_on_plateau", "greedy", "one_cycle", "rex"}) {
    if (key.is(missing) && !t.is_typed("lr-scheduler-type")) {
      return t.refuse(key, "is a schedule that kbit lacks",
                      "give another, as in --lr-scheduler-type cosine");
    }
  }
  t.set("lr-scheduler-type", key, key.text());
}

void train_on_prompts(Translation& t, const ConfigKey& key) {
  if (!key.is_on()) return;
  if (t.method() != "sft") return t.ignore(key);
  t.set("assistant-only-loss", key, "false");
  t.set("completion-only-loss", key, "false");
}

void read_held_out_size(Translation& t, const ConfigKey& key) {
  if (key.number() == 0 || t.is_typed("eval-fraction")) return;
  if (key.number() < 1) return t.set("eval-fraction", key, key.text());
  t.refuse(key, "is a number of rows, but kbit holds out a fraction",
           "give one, as in --eval-fraction 0.05");
}

void use_own_chat_template(Translation& t, const ConfigKey& key) {
  if (t.is_typed("chat-template")) return;
  t.warn(key.describe() +
         " names a template of that tool; kbit uses the model's own chat template, unless "
         "--chat-template gives another");
}

void continue_adapter(Translation& t, const ConfigKey& key) {
  if (key.names().size() > 1 && !t.is_typed("adapter")) {
    return t.refuse(key, "names several adapters",
                    "merge all but the last into the model with `kbit merge`");
  }
  t.set("adapter", key, key.text());
  if (const std::string method = t.method(); method == "dpo" || method == "kto")
    t.warn("the reference model has the adapter of " + key.origin() + ", as it is at the start");
}

void check_loraplus(Translation& t, const std::vector<std::string>& modules) {
  const bool trains_embedding = std::ranges::any_of(
      modules, [](const std::string& name) { return name.find("embed") != std::string::npos; });
  if (trains_embedding && t.has("loraplus-lr-ratio"))
    t.warn("embeddings are trained at --learning-rate, and not at loraplus_lr_embedding");
}

bool has_any_key(const ConfigSection& file, std::initializer_list<std::string_view> names) {
  return std::ranges::any_of(names, [&](std::string_view name) { return file.has(name); });
}

std::string jinja_string(std::string_view text) {
  return Json(text).dump();
}

std::string jinja_column(std::string_view name) {
  return fmt::format("row[{}]", jinja_string(name));
}

std::vector<Json> sources_of_files(Translation& t, const ConfigSection& dataset,
                                   const Json& source) {
  const ConfigKey files = dataset["data_files"];
  const ConfigKey folder = dataset["data_dir"];
  if (!files.is_set() && !folder.is_set()) return {source};

  // In `datasets`, the path may also be the name of a file format.
  std::filesystem::path base = dataset["path"].text();
  for (const char* format : {"json", "csv", "parquet", "arrow", "text"}) {
    if (base == format) base.clear();
  }
  std::error_code absent;
  const ConfigKey& selector = files.is_set() ? files : folder;
  if (!base.empty() && !std::filesystem::is_directory(base, absent)) {
    t.refuse(selector, "selects files of a hub data set, which kbit reads only whole",
             "download those files, and give them with --data");
    return {};
  }
  if (folder.is_set()) base /= folder.text();

  std::vector<std::string> names = files.values;
  if (names.size() == 1 && names.front().starts_with('{')) {
    const std::string split = dataset["split"].text("train");
    names = ConfigSection(files)[split.substr(0, split.find('['))].values;
    if (names.empty()) t.refuse(files, "has no files for the split " + split, "add them");
  }
  std::vector<Json> sources(files.is_set() ? names.size() : 1, source);
  for (size_t i = 0; i < sources.size(); ++i)
    sources[i]["path"] = (files.is_set() ? base / names[i] : base).string();
  return sources;
}

void set_datasets(Translation& t, const ConfigKey& train_key, const ConfigKey& eval_key,
                  SourceReader read) {
  const auto sources_for = [&](std::string_view option_name, const ConfigKey& key) {
    return key.is_set() && !t.is_typed(option_name) ? read(t, key) : std::vector<Json>();
  };
  const std::vector<Json> train = sources_for("datasets", train_key);
  const std::vector<Json> eval = sources_for("eval-data", eval_key);
  for (const Json& source : train)
    t.set("datasets", train_key, source.is_string() ? source.get<std::string>() : source.dump());
  if (eval.empty()) return;

  // `--eval-data` is read with the run's options, which are also the defaults of the other sets.
  const Json columns = column_options_of(eval.front());
  const auto is_alike = [&](const Json& source) { return column_options_of(source) == columns; };
  const auto has_name = [](const Json& source) { return source.contains("name"); };
  if (!std::ranges::all_of(eval, is_alike) ||
      (!columns.empty() && !std::ranges::all_of(train, is_alike)) ||
      (std::ranges::any_of(eval, has_name) && !std::ranges::all_of(train, has_name))) {
    return t.refuse(eval_key, "is read differently from the other data sets",
                    "give the held-out rows with --eval-data, or use --eval-fraction");
  }
  for (const auto& [name, value] : columns.items())
    t.set(name, eval_key, value.is_string() ? value.get<std::string>() : value.dump());
  for (const Json& source : eval) {
    const std::string path = source.value("path", "");
    const std::string split = source.value("split", "");
    t.set("eval-data", eval_key, path);
    if (split.ends_with(']') || source.contains("max_samples"))
      t.warn(fmt::format("all rows of {} are evaluated, and not a part", eval_key.origin()));
    if (std::error_code absent; !split.empty() && !std::filesystem::is_regular_file(path, absent))
      t.set("dataset-test-split", eval_key, split.substr(0, split.find('[')));
    if (source.contains("name")) t.set("dataset-config", eval_key, source.value("name", ""));
  }
}

}  // namespace kbit::cli::keys
