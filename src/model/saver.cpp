#include "model/saver.h"

#include <algorithm>
#include <cmath>
#include <set>

#include <fnmatch.h>
#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/progress.h"
#include "model/families/dialects.h"
#include "text/tokenizer_files.h"

namespace kbit {
namespace {

void save_tensor(CheckpointWriter& writer, const std::string& name, WeightSource& source,
                 bool is_row) {
  writer.begin({name, source.dtype(),
                is_row ? std::vector{source.cols()} : std::vector{source.rows(), source.cols()}});
  source.for_each_band(1, [&](std::int64_t, const HostMatrix& band) {
    writer.write({band.data, band.row(band.rows)});
  });
}

void require_finite(const std::vector<float>& scales, const ModulePlan& module) {
  if (std::ranges::all_of(scales, [](float scale) { return std::isfinite(scale); })) return;
  throw error(
      "{} has weights that are infinite or NaN{}", module.name,
      module.format.storage == Storage::int8 ? " in float16, which int8 passes through" : "")
      .cure("check the checkpoint and --dtype, or list the module in --skip-modules");
}

void save_module(CheckpointWriter& writer, const ModulePlan& module, ModuleReader& reader,
                 DType code_label) {
  if (is_four_bit(module.format.storage)) {
    const FourBitModule& quantized = reader.four_bits(module);
    require_finite(quantized.matrix.scales, module);
    write_quantized(writer, module.name, quantized, module.dtype, code_label);
  } else if (module.format.storage == Storage::int8) {
    const quant::Int8Matrix& quantized = reader.int8(module);
    require_finite(quantized.scales, module);
    write_quantized(writer, module.name, quantized);
  } else {
    save_tensor(writer, module.name + ".weight", *reader.stored_weight(module),
                module.spec.kind == ModuleKind::norm);
  }
  if (module.spec.has_bias) save_tensor(writer, module.name + ".bias", *reader.bias(module), true);
}

Json quantization_config_of(const LoadPlan& plan) {
  // transformers has no fast arithmetic of our kind, and does best in the weights' own type.
  const DType compute =
      plan.compute == Compute::fast ? plan.dtype.value : factor_type(plan.compute);
  QuantConfig config{.quantization = plan.quantization,
                     .compute_dtype = std::string(name_of(compute))};
  // Whole paths mean the same under every release's rule of matching.
  std::vector<std::string>& skipped = config.skip_modules.emplace();
  for (const ModulePlan& module : plan.modules) {
    if (module.spec.kind == ModuleKind::linear && !is_quantized(module.format.storage)) {
      skipped.push_back(module.path);
    }
    if (module.kept_in_fp32) config.keep_in_fp32.push_back(module.name);
  }
  for (const auto& [part, tensors] : plan.other_parts) {
    // Releases of transformers differ in whether such a part is inside `model`.
    if (!has_quantized_modules(tensors)) skipped.insert(skipped.end(), {part, "model." + part});
  }
  return to_json(config);
}

/// An offline cache may well lack the files that kbit itself does not read.
enum class Need { always, if_at_hand };

void copy_files(const Repository& repository, const fs::path& folder, Need need,
                std::initializer_list<std::string> patterns) {
  std::set<std::string> files;
  const std::vector<std::string> known = repository.files();
  for (const std::string& pattern : patterns) {
    if (pattern.find('*') == std::string::npos) files.insert(pattern);
    for (const std::string& file : known) {
      if (fnmatch(pattern.c_str(), file.c_str(), FNM_PATHNAME) == 0) files.insert(file);
    }
  }
  for (const std::string& file : files) {
    std::optional<fs::path> path;
    try {
      path = repository.find(file);
    } catch (const Error& failure) {
      if (need == Need::always) throw;
      log::warning("leaving out {}: {}", file, failure.cause());
    }
    if (!path) continue;
    fs::create_directories((folder / file).parent_path());
    write_file(folder / file, read_file(*path));
  }
}

}  // namespace

std::uint64_t save_weights(const LoadPlan& plan, ModuleReader& reader, const fs::path& folder,
                           std::uint64_t max_shard_bytes) {
  size_t header_room = 0;
  std::uint64_t total = 0;
  std::uint64_t work = 0;
  // Beside quantizing, copying takes no time.
  const auto work_of = [&](const ModulePlan& module) {
    return plan.quantization && !is_quantized(module.format.storage) ? 0 : plan.saved_bytes(module);
  };
  for (const ModulePlan& module : plan.modules) {
    header_room += module_header_bytes(module.name);
    total += plan.saved_bytes(module);
    work += work_of(module);
  }
  for (const auto& [part, tensors] : plan.other_parts) {
    for (const auto& [name, tensor] : tensors)
      header_room += CheckpointWriter::header_bytes_for(name);
  }
  require_room(folder, total);
  CheckpointWriter writer(folder, max_shard_bytes, header_room);
  Progress progress(plan.quantization ? "quantizing" : "merging", work, Progress::Unit::bytes);
  for (const ModulePlan& module : plan.modules) {
    const std::uint64_t bytes = plan.saved_bytes(module);
    if (bytes == 0) continue;
    // Older releases of transformers want a module's tensors in one shard.
    constexpr std::uint64_t kBooksAndState = 1400;
    writer.keep_together(bytes + (is_quantized(module.format.storage) ? kBooksAndState : 0));
    save_module(writer, module, reader, plan.quantization.value_or(Quantization()).code_label);
    progress.advance(work_of(module));
  }
  for (const auto& [part, tensors] : plan.other_parts) {
    for (const auto& [name, tensor] : tensors) {
      writer.begin({name, tensor.dtype, tensor.shape});
      writer.write(tensor.bytes);
      tensor.file->release(tensor.bytes);
    }
  }
  return writer.commit();
}

void save_config(const LoadPlan& plan, const Config& original, const fs::path& folder) {
  Json json = original.json();
  // Releases of transformers differ in which key they read.
  json["dtype"] = name_of(plan.dtype.value);
  if (json.contains("torch_dtype")) json["torch_dtype"] = json["dtype"];
  json["tie_word_embeddings"] = plan.saves_tied();
  if (const std::string_view section = family_named(plan.family).section; json.contains(section)) {
    for (const char* key : {"dtype", "torch_dtype"}) {
      if (json[section].contains(key)) json[section][key] = json["dtype"];
    }
  }
  json.erase(kEncoderKey);
  if (plan.quantization) {
    json["quantization_config"] = quantization_config_of(plan);
    const Encoder encoder = plan.quantization->encoder;
    if (encoder != Encoder::plain) json[kEncoderKey] = name_of(encoder);
  } else {
    json.erase("quantization_config");
  }
  write_json_file(folder / "config.json", json);
}

void copy_companion_files(const Repository& repository, const fs::path& folder) {
  copy_files(repository, folder, Need::always,
             {"generation_config.json", "tokenizer.json", "tokenizer_config.json",
              "chat_template.jinja", "chat_template.json", "additional_chat_templates/*"});
  // Reading the tokenizer fetches those that it needs.
  const text::Dialect dialect = dialect_of(repository);
  if (dialect.format != text::Dialect::Format::tokenizer_json) {
    text::read_tokenizer_files(repository, dialect);
  }
  copy_files(repository, folder, Need::if_at_hand,
             {"special_tokens_map.json", "added_tokens.json", "tokenizer.model", "vocab.json",
              "merges.txt", "tokenization_*.py", "*LICENSE*", "NOTICE*", "USE_POLICY*"});
}

void copy_files_for_transformers(const Repository& repository, const Config& config,
                                 const fs::path& folder) {
  copy_files(repository, folder, Need::if_at_hand, {"*processor_config.json"});
  // The modules that the config names import others.
  if (config.has("auto_map")) copy_files(repository, folder, Need::if_at_hand, {"*.py"});
}

}  // namespace kbit
