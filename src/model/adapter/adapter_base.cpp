#include "model/adapter/adapter_base.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/os/shell.h"
#include "formats/gguf/own_keys.h"
#include "formats/gguf/reader.h"
#include "model/adapter/lora_config.h"
#include "model/loading/policy.h"

namespace kbit {
namespace {

constexpr const char* kOptionsFile = "kbit_adapter.json";
constexpr int kOptionsVersion = 1;

LoadOptions read_weight_options(const Config& file) {
  if (const int version = file.size("version"); version != kOptionsVersion) {
    throw error("{} is of version {}, and this kbit reads version {}", file.origin(), version,
                kOptionsVersion)
        .cure("update kbit, or delete the file and give --quant");
  }
  LoadOptions options;
  options.quant = file.get<std::string>("quant").value_or("");
  if (options.quant.empty()) throw file.bad_value("quant", "nf4, fp4, int8, w4a16, fp8 or none");
  options.double_quant = file.get<bool>("double_quant");
  options.quant_block_size = file.get<int>("quant_block_size");
  if (read_quant_method(file, "encoder") == QuantMethod::search) options.quant_search = true;
  options.int8_threshold = file.get<float>("int8_threshold");
  options.skip_modules = file.list<std::string>("skip_modules");
  options.keep_in_fp32 = file.list<std::string>("keep_in_fp32");
  options.quantize_head = file.flag("quantize_head");
  options.quantize_sensitive = file.flag("quantize_sensitive");
  options.dtype = file.get<std::string>("dtype").value_or("auto");
  try {
    const QuantPolicy checked(options);
  } catch (const Error& failure) {
    throw error("in {}, {}", file.origin(), failure.cause())
        .cure("correct the file, or delete it and give --quant");
  }
  return options;
}

}  // namespace

AdapterBase AdapterBase::read(const Repository& adapter) {
  if (adapter.is_gguf()) {
    AdapterBase base;
    base.lineage = adapter.gguf().keys().find<std::string_view>(gguf::kLineageKey).value_or("");
    return base;
  }
  const Config config = Config::read(adapter.require(kAdapterConfigFile));
  AdapterBase base{config.get<std::string>("base_model_name_or_path").value_or(""),
                   config.get<std::string>("revision").value_or("")};
  if (const auto path = adapter.find(kOptionsFile)) {
    const Config file = Config::read(*path);
    base.weights = read_weight_options(file);
    base.method = read_quant_method(file, "encoder");
    base.fingerprint = Fingerprint::read(file);
    base.rounds_to_nearest = !file.has("base") || file.flag("rounds_to_nearest");
    base.checkpoint_format = file.get<std::string>("checkpoint_format").value_or("");
    base.has_folded_scales = file.flag("folded_scales");
    base.is_for_plain_text = file.flag("plain_text");
    base.lineage = file.get<std::string>("lineage").value_or("");
    if (file.has("score_head")) base.score_head = ScoreHead::read(file.section("score_head"), 1);
    if (file.has("chat_template_kwargs"))
      base.chat_template_kwargs = file.section("chat_template_kwargs").json().dump();
  }
  return base;
}

std::string AdapterBase::template_kwargs_with(const std::string& given) const {
  if (given.empty() || chat_template_kwargs.empty()) return given + chat_template_kwargs;
  const Json changes = parse_json(given, "chat_template_kwargs");
  // A value that is not an object is refused later, when the chat template is loaded.
  if (!changes.is_object()) return given;
  Json all = Json::parse(chat_template_kwargs);
  all.update(changes);
  return all.dump();
}

void AdapterBase::save_options(const fs::path& folder) const {
  if (!weights) return;
  const auto or_null = [](const auto& value) { return value ? Json(*value) : Json(); };
  Json json{{"version", kOptionsVersion},
            {"quant", weights->quant},
            {"double_quant", or_null(weights->double_quant)},
            {"quant_block_size", or_null(weights->quant_block_size)},
            {"encoder", name_of(method)},
            {"int8_threshold", or_null(weights->int8_threshold)},
            {"skip_modules", weights->skip_modules},
            {"keep_in_fp32", weights->keep_in_fp32},
            {"quantize_head", weights->quantize_head},
            {"dtype", weights->dtype},
            {"rounds_to_nearest", rounds_to_nearest},
            {"plain_text", is_for_plain_text},
            {"lineage", lineage},
            {"chat_template_kwargs",
             chat_template_kwargs.empty() ? Json() : Json::parse(chat_template_kwargs)}};
  if (weights->quantize_sensitive) json["quantize_sensitive"] = true;
  if (!checkpoint_format.empty()) json["checkpoint_format"] = checkpoint_format;
  if (has_folded_scales) json["folded_scales"] = true;
  if (score_head) json["score_head"] = score_head->to_json();
  fingerprint.add_to(json);
  write_json_file(folder / kOptionsFile, json);
}

LoadOptions AdapterBase::as_defaults_for(LoadOptions given, const Architecture& base) const {
  given.chat_template_kwargs = template_kwargs_with(given.chat_template_kwargs);
  if (!weights) return given;
  const std::optional<Quantization> stored = base.quantized.value_or(QuantConfig()).quantization;
  if (stored && (!checkpoint_format.empty() || !is_bitsandbytes(stored->storage))) {
    if (checkpoint_format.empty()) return given;
    if (given.keep_in_fp32.empty()) given.keep_in_fp32 = weights->keep_in_fp32;
    if (given.dtype == "auto") given.dtype = weights->dtype;
    return given;
  }
  const bool is_nf4_or_fp4 = weights->quant.ends_with('4');
  const bool has_blocks = is_nf4_or_fp4 || weights->quant == "w4a16";
  const bool implies_other_format =
      (given.double_quant == true && !is_nf4_or_fp4) || (given.quant_block_size && !has_blocks) ||
      (given.quant_search == true && !has_blocks && weights->quant != "fp8");
  if (given.load_in_4bit || !given.quantization_config.empty() ||
      (!given.quant.empty() && given.quant != weights->quant) || implies_other_format ||
      ((given.quantize_head || given.quantize_sensitive) && weights->quant == "none")) {
    return given;
  }
  given.quant = weights->quant;
  if (!given.double_quant) given.double_quant = weights->double_quant;
  if (!given.quant_block_size) given.quant_block_size = weights->quant_block_size;
  if (!given.quant_search) given.quant_search = weights->quant_search;
  if (!given.int8_threshold) given.int8_threshold = weights->int8_threshold;
  if (given.skip_modules.empty()) given.skip_modules = weights->skip_modules;
  if (given.keep_in_fp32.empty()) given.keep_in_fp32 = weights->keep_in_fp32;
  if (given.dtype == "auto") given.dtype = weights->dtype;
  given.quantize_head = given.quantize_head || weights->quantize_head;
  given.quantize_sensitive = given.quantize_sensitive || weights->quantize_sensitive;
  return given;
}

std::string AdapterBase::quantization_as_options(bool for_shell) const {
  const auto spelled = [&](const char* text) { return for_shell ? text : spell_options(text); };
  if (!weights) return {};
  std::string options = spelled(" --quant ") + weights->quant;
  if (weights->double_quant == false) options += spelled(" --no-double-quant");
  // W4A16's default depends on the model.
  if (const std::optional<int> size = weights->quant_block_size;
      size && (size != Quantization().block_size || weights->quant == "w4a16"))
    options += spelled(" --quant-block-size ") + std::to_string(*size);
  if (weights->quant_search == true) options += spelled(" --quant-search");
  if (weights->quantize_head) options += spelled(" --quantize-head");
  if (weights->quantize_sensitive) options += spelled(" --quantize-sensitive");
  if (!weights->skip_modules.empty() && weights->quant != "none")
    options += spelled(" --skip-modules ") +
               shell_quoted(fmt::to_string(fmt::join(weights->skip_modules, ",")));
  if (!weights->keep_in_fp32.empty() && weights->quant != "none")
    options += spelled(" --keep-in-fp32 ") +
               shell_quoted(fmt::to_string(fmt::join(weights->keep_in_fp32, ",")));
  return options;
}

}  // namespace kbit
