#include <memory>
#include <optional>
#include <ranges>

#include <fmt/ranges.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/os/shell.h"
#include "base/strings.h"
#include "convert/calibration/calibration.h"
#include "convert/export_text.h"
#include "convert/gguf/own_file.h"
#include "convert/gguf/weights.h"
#include "convert/merge/merge_plan.h"
#include "convert/merge/merged_model.h"
#include "convert/merge/merged_reader.h"
#include "formats/gguf/own_keys.h"
#include "formats/output.h"
#include "kbit/merge.h"
#include "model/formats/gguf.h"
#include "train/report/hub_push.h"

namespace kbit {
namespace {

/// The names of the GGUF file and its Modelfile.
struct ExportPaths {
  explicit ExportPaths(const std::string& output_file)
      : gguf(output_file), modelfile(fs::path(gguf).replace_extension(".Modelfile")) {
    if (gguf.extension() != ".gguf") {
      throw error("the output '{}' does not end in .gguf", output_file)
          .cure("give a file's name, such as model.gguf");
    }
    ollama::Modelfile::check_name(gguf.filename().string());
  }

  fs::path gguf;
  fs::path modelfile;
};

/// The context length that the file declares.
int exported_context(const OpenedModel& opened) {
  const int most = opened.architecture.spec.max_positions;
  const int exact = opened.repository.is_gguf() ? most : GgufLayout(opened.plan()).exact_context();
  if (const int asked = opened.options.max_model_len; asked != 0) {
    if (asked < most && opened.architecture.spec.learned_positions) {
      throw error("--max-model-len is {}, but llama.cpp needs the model's {} learned positions",
                  asked, most)
          .cure("drop it");
    }
    if (asked >= 1 && asked <= most) return asked;
    throw error("--max-model-len is {}, but the model was made for {} positions", asked, most)
        .cure("set it to {} or less", most);
  }
  if (exact < most) {
    log::info(
        "note: the file declares a context of {} tokens, not the model's {}, since llama.cpp would "
        "give other answers in a longer one; --max-model-len declares another",
        exact, most);
  }
  return exact;
}

const GgufFileType& check_export_options(const ExportOptions& options) {
  const char* usual = options.adapter_only ? "f16" : "q8_0";
  const GgufFileType& type = GgufFileType::named(options.type.empty() ? usual : options.type);
  if (options.adapter_only && type.is_quantized()) {
    throw error("--type {} is for whole models, and --adapter-only is given", type.name)
        .cure("choose f16, bf16 or f32");
  }
  if (!options.calibration_data.empty() && !type.is_quantized()) {
    throw error("--calibration-data applies to quantized types, but --type is {}", type.name)
        .cure("drop it, or export a whole model in a type such as q4_k_m");
  }
  if (is_into_original(options.into) && options.adapter_only)
    throw error("--into has no meaning with --adapter-only").cure("drop one of the two");
  return type;
}

/// Points an adapter's Modelfile at its base. Unless that is a GGUF file, it names one beside the
/// adapter, and tells the user how to export that. Returns the base's path.
fs::path name_base_of_adapter(const OpenedModel& opened, const LoadPlan& loaded,
                              const ExportPaths& paths, ollama::Modelfile& modelfile) {
  if (opened.repository.is_gguf()) {
    const fs::path own =
        fs::proximate(opened.repository.gguf().path(), fs::absolute(paths.gguf).parent_path());
    ollama::Modelfile::check_name(own.string());
    modelfile.adapter = std::exchange(modelfile.model, own.string());
    return fs::proximate(opened.repository.gguf().path());
  }
  fs::path base = fs::path(paths.gguf).replace_extension(".base.gguf");
  modelfile.adapter = std::exchange(modelfile.model, base.filename().string());
  const AdapterBase recorded = opened.as_base(loaded);
  std::string options =
      recorded.revision.empty() ? "" : " --revision " + shell_quoted(recorded.revision);
  if (!opened.architecture.quantized)
    options += recorded.quantization_as_options(/*for_shell=*/true);
  log::info("note: the adapter needs its base too: kbit export {}{} -o {}",
            shell_quoted(recorded.name), options, shell_quoted(base.string()));
  return base;
}

void record_fine_tunes(const OpenedModel& opened, bool is_adapter, gguf::Metadata& metadata) {
  if (!is_adapter) {
    const std::vector<std::string> merged = adapters_after_merge(opened);
    if (!merged.empty()) metadata.add(gguf::kMergedAdaptersKey, merged);
  } else if (!opened.adapter_base.lineage.empty()) {
    metadata.add(gguf::kLineageKey, opened.adapter_base.lineage);
  }
}

void warn_of_second_rounding(const OpenedModel& opened, const LoadPlan& loaded,
                             const GgufFileType& type) {
  if (!opened.repository.is_gguf() || !loaded.quantization || !type.is_quantized() ||
      opened.adapter_plan)
    return;
  log::warning("{} is already quantized ({}), so the export cannot be more accurate than that",
               opened.repository.name(), loaded.quant_name());
}

/// The base's GGUF file, if it has one whose metadata also describes the model of `plan`.
std::optional<GgufModelFile> file_to_rewrite(const OpenedModel& opened, const LoadPlan& plan,
                                             bool is_adapter) {
  if (!opened.repository.is_gguf()) return std::nullopt;
  GgufModelFile file(opened.repository.gguf());
  if (file.plan().spec == plan.spec && (is_adapter || !adds_tokens_to_base(opened))) return file;
  log::info(
      "note: the adapter changes the vocabulary, unties the head or adds biases, so the export has "
      "metadata and types of its own, not those of {}",
      opened.repository.name());
  return std::nullopt;
}

void describe_kind(std::string_view architecture, bool is_adapter, const GgufFileType& type,
                   gguf::Metadata& metadata) {
  metadata.add("general.architecture", std::string(architecture));
  metadata.add("general.type", is_adapter ? "adapter" : "model");
  metadata.add_size("general.file_type", type.number);
  metadata.add_size("general.quantization_version", 2);
}

void warn_of_differences(const LoadPlan& plan, const GgufLayout& layout, int context,
                         bool is_adapter) {
  if (!is_adapter && !plan.towers.empty()) {
    log::warning("the export reads only text, and leaves out these modules: {}",
                 fmt::join(std::views::keys(plan.towers), ", "));
  }
  for (const std::string& warning : layout.warnings(context)) log::warning("{}", warning);
}

/// Writes nothing if the types of a GGUF base, which were not asked for, would lose the update.
std::optional<ExportResult> try_export(const std::string& model, const std::string& output_file,
                                       const ExportOptions& options, const Stopwatch& clock) {
  const GgufFileType& type = check_export_options(options);
  const ExportPaths paths(output_file);
  OpenedModel opened(model, options, QuantPolicy(options), DefaultQuant::none);
  opened.require_language_model("be exported to GGUF");
  opened.ignore_tensor_parallelism();
  require_adapter(opened, spell_options("--adapter-only"), options.adapter_only);
  require_adapter(opened, spell_options("--into original"), is_into_original(options.into));
  if (opened.repository.is_gguf() && options.type.empty() && !options.calibration_data.empty()) {
    throw error("--calibration-data has no effect on a GGUF file that keeps its types")
        .cure("drop it, or give a --type");
  }
  // Everything that can fail without the weights is checked before they are downloaded.
  const Inputs inputs = opened.inputs(options.calibration_data);
  OutputFile gguf_file(paths.gguf, options.overwrite, inputs);
  OutputFile ollama_file(paths.modelfile, options.overwrite, inputs);
  const HubPush push(options, paths.gguf);
  const int context = exported_context(opened);
  ExportedText text(opened, context);
  ollama::Modelfile modelfile = text.modelfile();
  modelfile.model = paths.gguf.filename().string();
  std::optional<Calibration> calibration;
  if (!options.calibration_data.empty()) calibration.emplace(opened, options, /*holds_out=*/false);

  MergePlan merge_plan(opened, is_into_original(options.into));
  const LoadPlan plan = options.adapter_only
                            ? merge_plan.base
                            : MergedModel(opened.config, opened.repository, merge_plan.base,
                                          merge_plan.merger.updates())
                                  .plan;
  const std::optional<GgufModelFile> own = file_to_rewrite(opened, plan, options.adapter_only);
  const GgufLayout layout = own ? own->layout() : GgufLayout(plan);
  const bool keeps_types = own && options.type.empty() && !options.adapter_only;
  gguf::Metadata metadata;
  std::optional<MergedReader> observed;
  std::optional<Calibrator> calibrator;
  std::unique_ptr<GgufWeights> weights;
  fs::path base;
  if (options.adapter_only) {
    // llama.cpp reads an alpha of 0 as "no scaling".
    const float alpha =
        merge_plan.adapter->config.alpha != 0 ? merge_plan.adapter->config.alpha : 1;
    weights = std::make_unique<GgufAdapter>(plan, layout, *merge_plan.adapter, type.usual, alpha);
    if (own) require_lora_targets_in(*own, weights->tensors());
    describe_kind(own ? own->architecture_name() : layout.architecture.name, true, type, metadata);
    metadata.add("general.name", paths.gguf.stem().string());
    metadata.add("adapter.type", "lora");
    metadata.add("adapter.lora.alpha", alpha);
    base = name_base_of_adapter(opened, merge_plan.loaded, paths, modelfile);
  } else {
    auto whole =
        own ? std::make_unique<GgufModel>(*own, keeps_types ? nullptr : &type, merge_plan.merger)
            : std::make_unique<GgufModel>(layout, type);
    if (calibration) {
      observed.emplace(merge_plan.merger, calibration->backend());
      whole->calibrate_with(calibrator.emplace(plan, *observed, calibration->backend(),
                                               calibration->windows(), whole->quantized_matrices(),
                                               calibration->budget()));
    }
    weights = std::move(whole);
    if (own) {
      describe_as_base(opened, context, keeps_types ? nullptr : &type, metadata);
    } else {
      describe_kind(layout.architecture.name, false, type, metadata);
      layout.describe(context, metadata);
      text.describe(paths.gguf.stem().string(), metadata);
    }
  }
  record_fine_tunes(opened, options.adapter_only, metadata);
  if (!keeps_types) warn_of_second_rounding(opened, merge_plan.loaded, type);
  if (!own) warn_of_differences(plan, layout, context, options.adapter_only);
  if (layout.architecture.has_ollama_template) {
    log::info(
        "note: for a {} model, Ollama builds prompts and reads tool calls with its own code, and "
        "ignores the Modelfile's template",
        layout.architecture.name);
  }

  gguf::Writer writer(gguf_file.path(), metadata, weights->tensors());
  write_file(ollama_file.path(), modelfile.text());
  const MergeMetrics metrics = weights->write(writer, merge_plan.merger);
  if (const double kept = metrics.kept().value_or(1); keeps_types && kept < 0.9) {
    log::info("note: the types of {} hold only {:.0f}% of the update, so q8_0 is written instead",
              opened.repository.name(), 100 * kept);
    return std::nullopt;
  }
  plan.require_unchanged_files();
  writer.commit();
  // The target is checked again, since the export may have taken a long time.
  ollama_file.check_target();
  gguf_file.commit();
  ollama_file.commit();
  merge_plan.warn_if_untrained(metrics);
  const std::string type_name =
      keeps_types ? ascii_lower(gguf_type_name(own->reader())) : std::string(type.name);
  return ExportResult{writer.bytes(),
                      metrics.drift(),
                      type_name,
                      paths.modelfile.string(),
                      clock.seconds(),
                      metrics.kept(),
                      metrics.noise(),
                      base.string(),
                      push.upload(fs::absolute(paths.gguf).parent_path(),
                                  {paths.gguf.filename(), paths.modelfile.filename()})};
}

}  // namespace

ExportResult export_gguf(const std::string& model, const std::string& output_file,
                         const ExportOptions& options) {
  const Stopwatch clock;
  ExportOptions attempt = options;
  for (;; attempt.type = "q8_0") {
    if (const auto result = try_export(model, output_file, attempt, clock)) return *result;
  }
}

}  // namespace kbit
