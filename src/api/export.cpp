#include <memory>

#include "api/calibration.h"
#include "api/export_text.h"
#include "api/merging.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/shell.h"
#include "kbit/merge.h"
#include "model/gguf/weights.h"
#include "model/merge/merged_model.h"
#include "model/merge/merged_reader.h"

namespace kbit {
namespace {

/// The GGUF file and its Modelfile.
struct ExportPaths {
  ExportPaths(const std::string& output_file, const ExportOptions& options)
      : gguf(output_file), modelfile(fs::path(gguf).replace_extension(".Modelfile")) {
    // No input has such a name, so none can be replaced.
    if (gguf.extension() != ".gguf") {
      throw error("the output '{}' does not end in .gguf", output_file)
          .cure("give a file's name, such as model.gguf");
    }
    ollama::Modelfile::check_name(gguf.filename().string());
    require_free(options);
  }

  void require_free(const ExportOptions& options) const {
    std::error_code absent;
    for (const fs::path& path : {gguf, modelfile}) {
      if (!fs::exists(path, absent)) continue;
      if (!fs::is_regular_file(path) || fs::equivalent(path, options.chat_template, absent))
        throw error("{} is a folder, a device or an input", path.string())
            .cure("choose another name");
      if (!options.overwrite && fs::file_size(path) > 0)
        throw error("{} exists", path.string()).cure("choose another name, or add --overwrite");
    }
  }

  fs::path gguf;
  fs::path modelfile;
};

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

/// An adapter's Modelfile needs a base, which is expected beside it.
void name_base_of_adapter(const OpenedModel& opened, const LoadPlan& loaded,
                          const ExportPaths& paths, ollama::Modelfile& modelfile) {
  const fs::path base = fs::path(paths.gguf).replace_extension(".base.gguf");
  modelfile.adapter = std::exchange(modelfile.model, base.filename().string());
  const AdapterBase recorded = opened.as_base(loaded);
  std::string options =
      recorded.revision.empty() ? "" : " --revision " + shell_quoted(recorded.revision);
  if (!opened.architecture.quantized) options += recorded.quantization_as_options();
  log::info("note: the Modelfile needs the base too: kbit export {}{} -o {}",
            shell_quoted(recorded.name), options, shell_quoted(base.string()));
}

}  // namespace

ExportResult export_gguf(const std::string& model, const std::string& output_file,
                         const ExportOptions& options) {
  const Stopwatch clock;
  const GgufFileType& type = check_export_options(options);
  const ExportPaths paths(output_file, options);
  OpenedModel opened(model, options, Policy(options), DefaultQuant::none);
  opened.keep_whole();
  require_adapter(opened, "--adapter-only", options.adapter_only);
  require_adapter(opened, "--into original", is_into_original(options.into));
  // Whatever can be refused is refused before the weights are fetched.
  if (opened.needs_download()) GgufArchitecture::of(opened.plan());
  ExportedText text(opened);
  ollama::Modelfile modelfile = text.modelfile();
  modelfile.model = paths.gguf.filename().string();
  std::optional<Calibration> calibration;
  if (!options.calibration_data.empty()) calibration.emplace(opened, options, /*holds_out=*/false);

  Merging merging(opened, is_into_original(options.into));
  const LoadPlan plan = options.adapter_only ? merging.base
                                             : MergedModel(opened.config, opened.repository,
                                                           merging.base, merging.merger.updates())
                                                   .plan;
  const GgufArchitecture& architecture = GgufArchitecture::of(plan);
  gguf::Metadata metadata;
  metadata.add("general.architecture", std::string(architecture.name));
  metadata.add("general.type", options.adapter_only ? "adapter" : "model");
  metadata.add_size("general.file_type", type.number);
  metadata.add_size("general.quantization_version", 2);
  std::optional<MergedReader> observed;
  std::optional<Calibrator> calibrator;
  std::unique_ptr<GgufWeights> weights;
  if (options.adapter_only) {
    // llama.cpp takes an alpha of 0 for none.
    const float alpha = merging.adapter->config.alpha != 0 ? merging.adapter->config.alpha : 1;
    weights =
        std::make_unique<GgufAdapter>(plan, architecture, *merging.adapter, type.usual, alpha);
    metadata.add("general.name", paths.gguf.stem().string());
    metadata.add("adapter.type", "lora");
    metadata.add("adapter.lora.alpha", alpha);
    name_base_of_adapter(opened, merging.loaded, paths, modelfile);
  } else {
    auto whole = std::make_unique<GgufModel>(plan, architecture, type);
    if (calibration) {
      observed.emplace(merging.merger, calibration->backend());
      whole->calibrate_with(calibrator.emplace(plan, *observed, calibration->backend(),
                                               calibration->windows(), whole->quantized_matrices(),
                                               calibration->budget()));
    }
    weights = std::move(whole);
    architecture.describe(plan.spec, metadata);
    text.describe(paths.gguf.stem().string(), metadata);
    for (const auto& [part, tensors] : plan.other_parts)
      log::warning("the {} is left out, so the export reads only text", part);
  }
  for (const std::string& warning : architecture.warnings(plan.spec)) log::warning("{}", warning);

  std::error_code reported_below;
  fs::create_directories(paths.gguf.parent_path(), reported_below);
  gguf::Writer writer(paths.gguf, metadata, weights->tensors());
  AtomicFile beside(paths.modelfile);
  beside.write(modelfile.text());
  const Drift drift = weights->write(writer, merging.merger);
  // Checked again, since the work may have taken long.
  paths.require_free(options);
  writer.commit_with(beside);
  merging.warn_of(drift, type.is_quantized() ? "a --type with more bits has less, such as f16"
                                             : "--type f32 avoids it");
  return {writer.bytes(), drift.ratio(), std::string(type.name), paths.modelfile.string(),
          clock.seconds()};
}

}  // namespace kbit
