#include "model/formats/quant_config.h"

#include <nlohmann/json.hpp>

#include "base/strings.h"

namespace kbit {
namespace {

using Names = std::vector<std::string>;

/// Some releases of transformers write a dtype with its module, as in "torch.float16".
std::string type_name(const Config& config, const std::string& key, const char* fallback) {
  const std::string name = config.get<std::string>(key).value_or(fallback);
  return name.starts_with("torch.") ? name.substr(name.find('.') + 1) : name;
}

Quantization read_four_bits(const Config& config) {
  const std::string type = config.get<std::string>("bnb_4bit_quant_type").value_or("fp4");
  if (type != "nf4" && type != "fp4") throw config.bad_value("bnb_4bit_quant_type", "nf4 or fp4");
  const auto label = dtype_named(type_name(config, "bnb_4bit_quant_storage", "uint8"));
  if (!label || !(is_weight_type(*label) || label == DType::uint8 || label == DType::int8 ||
                  label == DType::float64)) {
    throw config.bad_value("bnb_4bit_quant_storage", "uint8, int8 or a floating-point type");
  }
  return {.storage = type == "nf4" ? Storage::nf4 : Storage::fp4,
          .double_quant = config.flag("bnb_4bit_use_double_quant"),
          .quant_storage = *label};
}

Quantization read_eight_bits(const Config& config) {
  const float threshold = config.get<float>("llm_int8_threshold").value_or(6);
  if (threshold < 0) throw config.bad_value("llm_int8_threshold", "0 or more");
  return {.storage = Storage::int8, .double_quant = false, .int8_threshold = threshold};
}

}  // namespace

std::string_view name_of(QuantMethod method) {
  if (method == QuantMethod::plain) return "plain";
  return method == QuantMethod::search ? "search" : "calibrated";
}

QuantMethod read_quant_method(const Config& config, const std::string& key) {
  const std::string name = config.get<std::string>(key).value_or("plain");
  for (const QuantMethod method :
       {QuantMethod::plain, QuantMethod::search, QuantMethod::calibrated}) {
    if (name == name_of(method)) return method;
  }
  throw config.bad_value(key, "plain, search or calibrated");
}

QuantConfig read_quant_config(const Config& config) {
  const auto flag = [&](const std::string& key) {
    return config.get<bool>(key).value_or(config.flag("_" + key));
  };
  const bool four = flag("load_in_4bit");
  const bool eight = flag("load_in_8bit");
  if (four && eight) throw config.bad_value("load_in_8bit", "false, since load_in_4bit is true,");

  QuantConfig result{.compute_dtype = type_name(config, "bnb_4bit_compute_dtype", "float32"),
                     .skip_modules = config.get<Names>("llm_int8_skip_modules"),
                     .keep_in_fp32 = config.list<std::string>("keep_in_fp32_modules")};
  if (four) result.quantization = read_four_bits(config);
  if (eight) result.quantization = read_eight_bits(config);
  return result;
}

QuantConfig read_users_quant_config(const Config& config) {
  const std::string method = config.get<std::string>("quant_method").value_or("bitsandbytes");
  if (!ascii_lower(method).starts_with("bitsandbytes")) {
    throw error("{} asks for the quantization method '{}', but must be a BitsAndBytesConfig",
                config.origin(), method)
        .cure("drop it; a quantized checkpoint needs no option, and --quant has w4a16 and fp8");
  }
  QuantConfig result = read_quant_config(config);
  const Json sample = to_json({.quantization = Quantization(), .keep_in_fp32 = {""}});
  Names known;
  for (const auto& item : sample.items()) known.push_back(item.key());
  for (const std::string& key : config.keys()) {
    if (sample.contains(key)) continue;
    const std::optional<std::string> suggestion = nearest(key, known);
    throw error("{} has the unknown key '{}'", config.origin(), key)
        .cure("{}", suggestion ? "did you mean " + *suggestion + "?"
                               : "use the keys of BitsAndBytesConfig");
  }
  if (config.get<bool>("llm_int8_has_fp16_weight") == true) {
    throw error("llm_int8_has_fp16_weight in {} is not supported", config.origin())
        .cure("set it to false, or use --quant none to keep the weights in 16 bits");
  }
  // The keys of the bit width that is switched off must be valid too.
  read_four_bits(config);
  read_eight_bits(config);
  const std::optional<DType> compute = dtype_named(result.compute_dtype);
  if (!compute || !is_weight_type(*compute)) {
    throw config.bad_value("bnb_4bit_compute_dtype", "float32, bfloat16 or float16");
  }
  if (!result.quantization) {
    throw error("{} sets neither load_in_4bit nor load_in_8bit", config.origin())
        .cure("set one of them to true, or use --quant none");
  }
  return result;
}

std::vector<std::string> unused_key_notes(const Config& config, Storage storage) {
  std::vector<std::string> notes;
  const auto note_if = [&](bool is_set, std::string_view key) {
    if (is_set) notes.push_back(fmt::format("{} has no effect with {}", key, name_of(storage)));
  };
  // transformers writes every key, so one at its default says nothing.
  if (storage == Storage::int8) {
    const Quantization how = read_four_bits(config);
    note_if(how.storage != Storage::fp4, "bnb_4bit_quant_type");
    note_if(how.double_quant, "bnb_4bit_use_double_quant");
    note_if(how.quant_storage != DType::uint8, "bnb_4bit_quant_storage");
    note_if(type_name(config, "bnb_4bit_compute_dtype", "float32") != "float32",
            "bnb_4bit_compute_dtype");
  } else {
    note_if(read_eight_bits(config).int8_threshold != Quantization().int8_threshold,
            "llm_int8_threshold");
  }
  if (config.get<bool>("llm_int8_enable_fp32_cpu_offload") == true) {
    notes.emplace_back(
        "llm_int8_enable_fp32_cpu_offload has no effect, since no module is offloaded");
  }
  return notes;
}

Json to_json(const QuantConfig& config) {
  const Quantization how = config.quantization.value_or(Quantization());
  const bool four = is_four_bit(how.storage);
  Json json{{"quant_method", "bitsandbytes"},
            {"load_in_4bit", four},
            {"load_in_8bit", !four},
            {"_load_in_4bit", four},
            {"_load_in_8bit", !four},
            {"bnb_4bit_quant_type", four ? name_of(how.storage) : "fp4"},
            {"bnb_4bit_use_double_quant", how.double_quant},
            {"bnb_4bit_compute_dtype", config.compute_dtype},
            {"bnb_4bit_quant_storage", name_of(how.quant_storage)},
            {"llm_int8_threshold", how.int8_threshold},
            {"llm_int8_skip_modules", config.skip_modules ? Json(*config.skip_modules) : Json()},
            {"llm_int8_has_fp16_weight", false},
            {"llm_int8_enable_fp32_cpu_offload", false}};
  if (!config.keep_in_fp32.empty()) json["keep_in_fp32_modules"] = config.keep_in_fp32;
  return json;
}

}  // namespace kbit
