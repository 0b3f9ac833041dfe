#include "kbit/merge.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "base/clock.h"
#include "base/log.h"
#include "convert/loader_limits.h"
#include "convert/merge/merge_plan.h"
#include "convert/merge/merged_model.h"
#include "convert/merge/merged_reader.h"
#include "convert/plan_to_save.h"
#include "formats/output.h"
#include "model/families/tokenizer_classes.h"
#include "model/formats/auxiliary_files.h"
#include "model/formats/saver.h"
#include "text/tokenizer/formats/tokenizer_files.h"
#include "train/report/hub_push.h"

namespace kbit {
namespace {

std::optional<DType> check_merge_options(const MergeOptions& options) {
  if (options.max_shard_size == 0)
    throw error("--max-shard-size is 0").cure("give a size, such as 2GB");
  if (options.output_dtype == "auto") return {};
  const std::optional<DType> dtype = dtype_named(options.output_dtype);
  if (dtype && is_weight_type(*dtype)) return dtype;
  throw error("--output-dtype '{}' is not supported", options.output_dtype)
      .cure("choose one of auto, float32, bfloat16, float16");
}

void require_mergeable(const MergePlan& merge_plan, const OpenedModel& opened, bool requantize) {
  const std::string& name = opened.repository.name();
  if (requantize && !merge_plan.loaded.quantization) {
    throw error("--requantize stores the result as the base was, but {} is not quantized", name)
        .cure("drop it, or merge and then use `kbit quantize`");
  }
  const LoadPlan& loaded = merge_plan.loaded;
  if (requantize && opened.options.quant.empty() &&
      loaded.quantization.value_or(Quantization()).storage == Storage::other) {
    throw error(
        "--requantize stores the result as the base was, but merge cannot write {}, the format of "
        "{}",
        loaded.quant_name(), name)
        .cure(
            "choose a format with --quant, write a GGUF with `kbit export`, or keep the adapter "
            "beside its base");
  }
  for (const auto& [part, tensors] : loaded.towers) {
    if (requantize || !loaded.has_quantized_modules(tensors)) continue;
    throw error("the {} of {} is quantized, and kbit can only copy it", part, name)
        .cure("give the model that it was made from as MODEL, or add --requantize");
  }
}

DType choose_merged_dtype(MergePlan& merge_plan, bool requantize) {
  const DType own = merge_plan.base.dtype.value;
  if (own == DType::float32 || requantize) return own;
  const double drift = estimate_rounding_drift(merge_plan.merger, own);
  constexpr double kMaxDrift = 0.25;
  if (drift <= kMaxDrift) return own;
  log::info(
      "note: writing float32, since the update is so small that rounding to {} would move the "
      "weights {:.2g} times as far",
      name_of(own), drift);
  return DType::float32;
}

LoadPlan stored_as(LoadPlan plan, DType dtype, bool requantize) {
  plan.dtype.value = dtype;
  if (!requantize) plan.quantization.reset();
  // A dequantized LM head no longer equals its embedding.
  if (!plan.saves_tied()) plan.modules.front().tied = plan.modules.back().tied = false;
  for (ModulePlan& module : plan.modules) {
    if (!module.keeps_dtype || dtype == DType::float32)
      module.dtype = module.bias_dtype = module.kept_in_fp32 ? DType::float32 : dtype;
    if (!requantize || !is_quantized(module.storage)) module.store_as(storage_of(module.dtype));
  }
  return plan;
}

/// Records the merge in the config. The keys survive quantization, so that an adapter can tell this
/// model from its base.
Config marked_as_merged(const OpenedModel& opened, const LoadPlan& base) {
  Json json = opened.config.json();
  json[kMergedKey] = true;
  json[kMergedAdaptersKey] = adapters_after_merge(opened);
  if (const auto& how = base.quantization; how && has_block_size(how->storage)) {
    json[kMergedBaseKey] = {{"quant", name_of(how->storage)},
                            {"quant_block_size", how->block_size},
                            {"encoder", name_of(how->method)}};
  }
  json.erase(kPlainTextKey);
  if (opened.takes_plain_text()) json[kPlainTextKey] = true;
  return {std::move(json), opened.config.origin()};
}

void save_chat_templates(const OpenedModel& opened, const fs::path& folder) {
  const LoadOptions& options = opened.options;
  if (options.chat_template.empty() && options.chat_template_kwargs.empty()) return;
  const std::map<std::string, std::string> templates = chat_templates_with_defaults(opened);
  if (templates.empty()) log::warning("there is no chat template for --chat-template-kwargs");
  if (!options.chat_template.empty()) fs::remove_all(folder / "additional_chat_templates");
  write_chat_templates(templates, folder);
}

/// Writes all EOS ids to generation_config.json, since transformers reads them from that file
/// alone.
void save_end_ids(const OpenedModel& opened, const fs::path& folder) {
  const fs::path path = folder / "generation_config.json";
  const Config own = fs::exists(path) ? Config::read(path) : opened.config;
  const std::vector<TokenId> all = all_end_ids(
      opened, *text::Tokenizer::load(opened.repository, tokenizer_class_of(opened.repository)));
  const auto listed = own.list<int>("eos_token_id");
  if (std::ranges::all_of(all, [&](TokenId id) { return std::ranges::count(listed, id) > 0; }))
    return;
  Json json = fs::exists(path) ? own.json() : generation_keys_in(opened.config);
  json["eos_token_id"] = all;
  write_json_file(path, json);
}

void save_text_files(const OpenedModel& opened, const fs::path& folder) {
  copy_auxiliary_files(opened.repository, folder);
  copy_files_for_transformers(opened.repository, opened.config, folder);
  if (!opened.architecture.score_head) copy_embedding_config(opened.repository, folder);
  save_chat_templates(opened, folder);
  if (text::has_tokenizer(opened.repository)) return save_end_ids(opened, folder);
  log::warning("{} has no tokenizer, so the result cannot read or write text until one is added",
               opened.name);
}

}  // namespace

MergeResult merge(const std::string& model, const std::string& output_dir,
                  const MergeOptions& options) {
  const Stopwatch clock;
  const std::optional<DType> asked = check_merge_options(options);
  const bool into_original = is_into_original(options.into);
  OpenedModel opened(model, options, QuantPolicy(options),
                     options.requantize ? DefaultQuant::nf4 : DefaultQuant::none);
  opened.ignore_tensor_parallelism();
  if (options.requantize && !opened.adapter) {
    throw error("--requantize is for merging an adapter, and {} has none", model)
        .cure("use `kbit quantize`");
  }
  require_adapter(opened, spell_options("--into original"), into_original);
  require_no_adapter_in(output_dir);
  OutputFolder output(output_dir, options.overwrite, opened.inputs());
  const HubPush push(options, output_dir);
  save_text_files(opened, output.path());

  // An adapter that records no quantization is assumed to be trained on the unquantized base.
  const bool takes_base_as_stored = options.requantize && !opened.adapter_base.weights &&
                                    !opened.architecture.quantized &&
                                    QuantPolicy(options).default_to_none();
  MergePlan merge_plan(opened, into_original || takes_base_as_stored, options.requantize);
  require_mergeable(merge_plan, opened, options.requantize);
  const DType dtype = asked ? *asked : choose_merged_dtype(merge_plan, options.requantize);
  const MergedModel merged(marked_as_merged(opened, merge_plan.base), opened.repository,
                           stored_as(options.requantize ? plan_to_save(opened) : merge_plan.base,
                                     dtype, options.requantize),
                           merge_plan.merger.updates());

  warn_of_second_quantization(opened, merged.plan);
  if (options.requantize) warn_of_limits_in_loaders(merged.plan);

  MergedReader reader(merge_plan.merger, *opened.backend);
  const std::uint64_t bytes =
      save_weights(merged.plan, reader, output.path(), options.max_shard_size);
  // config.json is written last, since it marks a folder as a model.
  save_config(merged.plan, merged.config, output.path());
  const std::set<std::string> written = entry_names(output.path());
  output.commit();
  const MergeMetrics& metrics = reader.metrics();
  merge_plan.warn_if_untrained(metrics);
  return {bytes,          metrics.drift(), std::string(name_of(dtype)),     clock.seconds(),
          metrics.kept(), metrics.noise(), push.upload(output_dir, written)};
}

}  // namespace kbit
