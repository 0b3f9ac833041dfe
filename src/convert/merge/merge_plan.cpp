#include "convert/merge/merge_plan.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "base/log.h"
#include "convert/plan_to_save.h"
#include "kbit/merge.h"
#include "text/chat/chat_request.h"
#include "text/chat/chat_templates.h"

namespace kbit {
namespace {

LoadPlan plan_with_headers(OpenedModel& opened, bool requantizes) {
  opened.read_headers();
  LoadPlan plan = opened.plan();
  log_warnings(requantizes ? plan_to_save(opened) : plan);
  if (opened.policy.dummy_weights())
    log::warning("--load-format dummy writes random weights, which are good only for benchmarks");
  return plan;
}

LoadPlan plan_as_trained(const OpenedModel& opened, const LoadPlan& loaded, const LoadPlan& base) {
  if (!opened.adapter_base.weights || opened.policy.dummy_weights())
    return opened.options.quant.empty() ? base : loaded;
  return opened.plan(QuantPolicy(*opened.adapter_base.weights));
}

/// The base for an adapter that is not merged into the original weights. Under `--requantize`,
/// W4A16 and FP8 only name the format to write, so the base stays as the adapter records it.
LoadPlan plan_of_base(const OpenedModel& opened, const LoadPlan& loaded, bool requantizes) {
  const bool converts = requantizes && opened.adapter_base.weights && !loaded.format &&
                        is_symmetric(loaded.quantization.value_or(Quantization()).storage);
  return converts ? plan_as_trained(opened, loaded, loaded) : loaded;
}

LoadPlan plan_of_original(const OpenedModel& opened) {
  LoadOptions options;
  options.quant = "none";
  options.dtype = opened.options.dtype;
  options.load_format = opened.options.load_format;
  LoadPlan plan = opened.plan(QuantPolicy(options));
  if (!plan.quantization) return plan;
  if (plan.format->has_folded_scales()) {
    throw error(
        "--into original cannot apply to {}, since {} has rescaled the inputs of its matrices",
        opened.repository.name(), plan.quant_name())
        .cure("drop --into");
  }
  throw error("--into original needs the weights from before quantizing, and {} is already {}",
              opened.repository.name(), plan.quant_name())
      .cure("give the model that it was made from as MODEL, with --adapter {}, or drop --into",
            opened.adapter->name());
}

}  // namespace

bool is_into_original(const std::string& into) {
  if (into == "original" || into == "dequantized") return into == "original";
  throw error("--into '{}' is not supported", into).cure("choose dequantized or original");
}

void require_adapter(const OpenedModel& opened, std::string_view option, bool is_given) {
  if (!is_given || opened.adapter) return;
  throw error("{} needs an adapter, and {} is none", option, opened.name)
      .cure("give an adapter as MODEL or with --adapter, or drop the option");
}

MergePlan::MergePlan(OpenedModel& opened, bool into_original, bool requantizes)
    : loaded(plan_with_headers(opened, requantizes)),
      base(into_original ? plan_of_original(opened) : plan_of_base(opened, loaded, requantizes)),
      trained_on(plan_as_trained(opened, loaded, base)),
      adapter(opened.adapter_plan ? &*opened.adapter_plan : nullptr),
      merger(base, trained_on, adapter, *opened.backend, opened.host_threads()) {
  if (adapter != nullptr)
    require_mergeable_base(opened.adapter_base, opened.as_base(base), into_original);
}

void MergePlan::warn_if_untrained(const MergeMetrics& metrics) const {
  if (adapter != nullptr && metrics.update == 0)
    log::warning("the adapter changes no matrix, as if it had not been trained");
}

std::map<std::string, std::string> chat_templates_with_defaults(const OpenedModel& opened) {
  const LoadOptions& options = opened.options;
  Json variables = Json::object();
  if (!options.chat_template_kwargs.empty()) {
    variables = parse_json(options.chat_template_kwargs, "chat_template_kwargs");
    text::check_template_kwargs(variables);
  }
  return (options.chat_template.empty() ? text::ChatTemplates::find(opened.repository)
                                        : text::ChatTemplates::from_option(options.chat_template))
      .sources_with_defaults(variables);
}

std::vector<TokenId> all_end_ids(const OpenedModel& opened, const text::Tokenizer& tokenizer) {
  std::vector<TokenId> ids;
  const auto add = [&](TokenId id) {
    if (std::ranges::count(ids, id) == 0) ids.push_back(id);
  };
  if (const std::optional<TokenId> id = tokenizer.eos_id()) add(*id);
  std::ranges::for_each(opened.generation_config().end_ids(), add);
  std::ranges::for_each(tokenizer.stop_ids(), add);
  return ids;
}

std::vector<std::string> adapters_after_merge(const OpenedModel& opened) {
  std::vector<std::string> adapters = opened.architecture.merged_adapters;
  if (opened.adapter_plan)
    adapters.push_back(merged_entry(*opened.adapter_plan, opened.adapter_base));
  return adapters;
}

}  // namespace kbit
