#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/clock.h"
#include "base/log.h"
#include "convert/calibration/calibration.h"
#include "convert/loader_limits.h"
#include "convert/plan_to_save.h"
#include "formats/output.h"
#include "kbit/checkpoint.h"
#include "model/formats/auxiliary_files.h"
#include "model/formats/saver.h"
#include "text/chat/chat_templates.h"
#include "text/tokenizer/formats/tokenizer_files.h"
#include "train/report/hub_push.h"

namespace kbit {
namespace {

void check_saving(const QuantizeOptions& options) {
  if (options.max_shard_size == 0)
    throw error("--max-shard-size is 0").cure("give a size, such as 2GB");
  if (!options.chat_template_kwargs.empty()) {
    throw error("a checkpoint has no place for --chat-template-kwargs")
        .cure("give them when running the model");
  }
  // Parsing throws if the file is not a valid template.
  if (!options.chat_template.empty()) text::ChatTemplates::from_option(options.chat_template);
}

/// Throws if the plan ignores an option. Loading only warns, but a checkpoint must be as requested.
void require_as_asked(const LoadPlan& plan, const OpenedModel& opened) {
  if (!plan.quantization) {
    throw error("these options leave every module unquantized")
        .cure("set --quant to nf4, fp4, int8, w4a16 or fp8, and skip fewer modules");
  }
  if (plan.overruled.empty()) return;
  throw error("{} is already quantized to {}, which rules out {}", opened.repository.name(),
              name_of(plan.quantization->storage), fmt::join(plan.overruled, " and "))
      .cure("quantize the model that it was made from");
}

void require_calibratable(const LoadPlan& plan, const OpenedModel& opened) {
  opened.require_language_model("be calibrated");
  const auto is_stored_so = [](const ModulePlan& module) { return module.quantized != nullptr; };
  if (opened.tensors ? std::ranges::any_of(plan.modules, is_stored_so)
                     : opened.architecture.quantized.has_value()) {
    throw error("{} is already quantized, which rules out --calibration-data", opened.name)
        .cure("quantize the model that it was made from");
  }
  if (!has_quant_methods(plan.quantization->storage)) {
    throw error("--calibration-data applies to 4-bit weights and fp8, but --quant is int8")
        .cure("drop one of the two");
  }
  if (opened.options.quant_search == false)
    throw error("--calibration-data contradicts --no-quant-search").cure("drop one of the two");
}

}  // namespace

QuantizeResult quantize(const std::string& model, const std::string& output_dir,
                        const QuantizeOptions& options) {
  const Stopwatch clock;
  check_saving(options);
  OpenedModel opened(model, options, QuantPolicy(options), DefaultQuant::nf4);
  opened.ignore_tensor_parallelism();
  if (opened.adapter) {
    throw error("{} is an adapter, which a quantized checkpoint has no place for",
                opened.adapter->name())
        .cure(
            "quantize its base, and give the adapter with --adapter when running that; or use "
            "`kbit merge --requantize`");
  }
  require_no_adapter_in(output_dir);
  OutputFolder output(output_dir, options.overwrite, opened.inputs(options.calibration_data));
  const HubPush push(options, output_dir);
  const bool calibrates = !options.calibration_data.empty();
  const auto checked_plan = [&] {
    LoadPlan plan = plan_to_save(opened);
    require_as_asked(plan, opened);
    if (calibrates) require_calibratable(plan, opened);
    return plan;
  };
  // Everything that can fail without the weights is checked before they are downloaded.
  if (opened.needs_download()) checked_plan();
  std::optional<Calibration> calibration;
  if (calibrates) calibration.emplace(opened, options, /*holds_out=*/true);
  opened.read_headers();
  LoadPlan plan = checked_plan();
  if (calibration) {
    calibration->require_room_to_report(plan);
    plan.quantization->method = QuantMethod::calibrated;
  }
  log_warnings(plan);
  if (opened.policy.dummy_weights()) {
    log::warning("--load-format dummy writes random weights, which are good only for benchmarks");
  }
  warn_of_second_quantization(opened, plan);
  warn_of_limits_in_loaders(plan);

  const fs::path& folder = output.path();
  copy_auxiliary_files(opened.repository, folder);
  copy_files_for_transformers(opened.repository, opened.config, folder);
  if (!opened.architecture.score_head) copy_embedding_config(opened.repository, folder);
  if (!text::has_tokenizer(opened.repository)) {
    log::warning("{} has no tokenizer, so {} cannot read or write text until one is added", model,
                 output_dir);
  }
  if (!options.chat_template.empty()) {
    fs::remove_all(folder / "additional_chat_templates");
    write_file(folder / "chat_template.jinja", text::read_template_option(options.chat_template));
  }
  save_config(plan, opened.config, folder);
  const auto save = [&](ModuleReader&& reader) {
    return save_weights(plan, reader, folder, options.max_shard_size);
  };
  QuantizeResult result;
  if (calibration) {
    result.bytes = save(CalibratedReader(plan, calibration->backend(), calibration->windows(),
                                         calibration->budget()));
    result.calibration = calibration->report(plan, folder);
  } else {
    result.bytes = save(ModuleReader(*opened.backend));
  }
  const std::set<std::string> written = entry_names(folder);
  output.commit();
  result.seconds = clock.seconds();
  result.hub_url = push.upload(output_dir, written);
  return result;
}

}  // namespace kbit
