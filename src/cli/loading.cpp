#include "cli/loading.h"

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/log.h"
#include "base/strings.h"
#include "cli/output.h"

namespace kbit::cli {
namespace {

constexpr int kUnquantized = 0;

/// PyTorch's name of a type, from any spelling that transformers or vLLM takes.
std::string read_dtype(Given given) {
  if (given.text.starts_with("torch.")) given.text.erase(0, given.text.find('.') + 1);
  if (given.text == "half") return "float16";
  if (given.text == "float") return "float32";
  return read_choice(given, "auto|float32|bfloat16|float16");
}

std::string read_device(const Given& given) {
  const std::string device = ascii_lower(given.text);
  if (device == "cuda" || device.starts_with("cuda:")) {
    throw not_supported(given.describe(), "use --device cpu");
  }
  return read_choice(given, "auto|cpu|reference");
}

/// Takes a device's name, a GPU's number, or either in the form {"": device}.
std::string read_device_map(Given given) {
  if (given.text.starts_with('{')) {
    const Json map = Json::parse(given.text, nullptr, /*allow_exceptions=*/false);
    if (map.size() != 1 || !map.contains("") || map.at("").is_structured()) {
      throw given.invalid("one device for the whole model");
    }
    given.text = map.at("").is_string() ? map.at("").get<std::string>() : map.at("").dump();
  }
  if (!given.text.empty() && given.text.find_first_not_of("0123456789") == std::string::npos) {
    given.text = "cuda:" + given.text;
  }
  return read_device(given);
}

Options planned_loading_options() {
  return {
      {"quant-block-size", planned(Arity::one, "64")},
      {"quant-search", planned(Arity::toggle, "false")},
      {"int8-threshold", planned(Arity::one)},
      {"skip-modules", planned(Arity::several)},
      {"quantize-head", planned(Arity::toggle, "false")},
      {"keep-in-fp32", planned(Arity::several)},
      {"quantization-config", planned(Arity::one)},
      {"adapter", planned(Arity::one)},
      {"speculative", planned(Arity::toggle, "false")},
      {"tensor-parallel-size", planned(Arity::one, "1"), "", {"-tp"}},
  };
}

std::string summary_of(const ModelInfo& info) {
  const auto parameters = static_cast<double>(info.parameters);
  const std::string size = parameters >= 999.5e6 ? fmt::format("{:.3g}B", parameters / 1e9)
                                                 : fmt::format("{:.3g}M", parameters / 1e6);
  return fmt::format("{} {}, {}, {}; {}, {}; loaded in {:.2f} s", info.family, size,
                     info.quant == "none" ? info.dtype : info.quant,
                     format_bytes(info.memory_bytes), info.isa.empty() ? info.device : info.isa,
                     counted(info.threads, "thread"), info.load_seconds);
}

}  // namespace

Loading::Loading(Parser& parser, Scope scope) {
  parser.positional({"model",
                     text("MODEL", name_),
                     "A Hugging Face id, or a folder that holds a checkpoint",
                     {"model-name-or-path"}},
                    Parser::Need::required);
  const auto add_for_weights = [&](std::string_view title, Options options) {
    if (scope == Scope::tokenizer) {
      for (Option& option : options) {
        option.value = no_effect(option.value.arity);
        option.help.clear();
      }
    }
    parser.section(title, options);
  };
  add_for_weights("Weights", weight_options());
  add_for_weights("Machine", machine_options());
  parser.section("Source and chat template", tokenizer_options());
  add_for_weights("As in TRL and vLLM", options_of_other_tools());
  parser.section("", planned_loading_options());
}

Options Loading::weight_options() {
  const auto quant = [this](const Given& given) {
    const std::string type = read_choice(given, "nf4|fp4|int8|none");
    if (type == "none" || type == "int8") return set_bits(type == "none" ? kUnquantized : 8, given);
    set_bits(4, given);
    four_bit_type_.set(type, given);
  };
  const auto double_quant = [this](const Given& given) {
    options_.double_quant = read_bool(given);
    if (*options_.double_quant) set_bits(4, given);
  };
  const auto dtype = [this](const Given& given) { options_.dtype = read_dtype(given); };
  const auto compute_dtype = [this](const Given& given) {
    options_.compute_dtype = read_dtype(given);
    if (options_.compute_dtype != "auto" && options_.compute_dtype != "float32") {
      throw not_supported(given.describe(), "use auto or float32");
    }
  };
  const auto load_format = [this](const Given& given) {
    const std::string format = read_choice(given, "auto|safetensors|bitsandbytes|dummy");
    if (format == "bitsandbytes") set_bits(4, given);
    if (format == "dummy") options_.load_format = format;
  };
  return {
      {"quant", {Arity::one, "nf4|none", quant}, "How to store the layers' matrices (nf4)"},
      {"double-quant",
       {Arity::toggle, "", double_quant},
       "Quantize the scales too (on)",
       {"use-bnb-nested-quant"}},
      {"dtype",
       {Arity::one, "TYPE", dtype},
       "Cast the weights first: float32, bfloat16, float16, or auto to follow the checkpoint",
       {"torch-dtype"}},
      {"compute-dtype",
       {Arity::one, "TYPE", compute_dtype},
       "Arithmetic: auto is fastest, float32 is exact (auto)"},
      {"load-format",
       {Arity::one, "auto|dummy", load_format},
       "dummy makes random weights from config.json alone"},
  };
}

Options Loading::machine_options() {
  const auto device = [this](const Given& given) { device_.set(read_device(given), given); };
  return {
      {"device", {Arity::one, "NAME", device}, "auto, cpu, or the plain and slow reference (auto)"},
      {"threads", integer(options_.threads, 0), "Threads to compute with (one for each core)"},
      {"max-memory", byte_size(options_.max_memory),
       "Memory to stay within, such as 4GB or 4GiB (all that is available)"},
      {"max-model-len", integer(options_.max_model_len, 1),
       "Context in tokens, prompt and answer together (the model's own)"},
      {"max-num-batched-tokens", integer(options_.max_num_batched_tokens, 1),
       fmt::format("Most tokens in one forward pass ({})", options_.max_num_batched_tokens)},
      {"max-num-seqs", integer(options_.max_num_seqs, 1),
       fmt::format("Most sequences in one forward pass ({})", options_.max_num_seqs)},
  };
}

Options Loading::tokenizer_options() {
  return {
      {"revision",
       text("NAME", options_.revision),
       "Branch, tag or commit of a hub model (main)",
       {"model-revision"}},
      {"chat-template", text("FILE", options_.chat_template),
       "A Jinja template to use in place of the model's own"},
      {"chat-template-kwargs", text("JSON", options_.chat_template_kwargs),
       "Further variables for the template"},
      {"allow-special-tokens", toggle(options_.allow_special_tokens),
       "Let a special token's spelling in a chat message become that token"},
  };
}

Options Loading::options_of_other_tools() {
  const auto load_in_4bit = [this](const Given& given) {
    if (!read_bool(given)) return four_bits_.set(false, given);
    set_bits(4, given);
    nested_by_default_ = false;
  };
  const auto load_in_8bit = [this](const Given& given) {
    read_bool(given) ? set_bits(8, given) : eight_bits_.set(false, given);
  };
  const auto quant_type = [this](const Given& given) {
    four_bit_type_.set(read_choice(given, "nf4|fp4"), given);
  };
  const auto quantization = [this](const Given& given) {
    read_choice(given, "bitsandbytes");
    set_bits(4, given);
  };
  const auto device_map = [this](const Given& given) {
    const std::string device = read_device_map(given);
    if (device != "auto") device_.set(device, given);
  };
  return {
      {"load-in-4bit", {Arity::toggle, "", load_in_4bit}, "NF4 without double quantization"},
      {"load-in-8bit", {Arity::toggle, "", load_in_8bit}},
      {"bnb-4bit-quant-type", {Arity::one, "nf4", quant_type}},
      {"quantization", {Arity::one, "bitsandbytes", quantization}, "NF4 with double quantization"},
      {"device-map", {Arity::one, "DEVICE", device_map}, "One device for the whole model"},
      {"trust-remote-code", no_effect(Arity::toggle)},
      {"enforce-eager", no_effect(Arity::toggle)},
      {"low-cpu-mem-usage", no_effect(Arity::toggle)},
      {"max-lora-rank", no_effect(Arity::one)},
      {"attn-implementation", no_effect(Arity::one)},
      {"block-size", no_effect(Arity::one)},
  };
}

void Loading::set_bits(int bits, const Given& given) {
  four_bits_.set(bits == 4, given);
  eight_bits_.set(bits == 8, given);
}

std::string Loading::quant() const {
  const std::string cure = "use --quant nf4 or --quant none";
  if (eight_bits_.value() == true) throw not_supported(eight_bits_.source().describe(), cure);
  if (four_bits_.value() == false) return "none";
  if (four_bit_type_.value() == "fp4")
    throw not_supported(four_bit_type_.source().describe(), cure);
  return four_bit_type_.value().value_or(four_bits_.value() ? "nf4" : "");
}

LoadOptions Loading::options() const {
  LoadOptions options = options_;
  options.quant = quant();
  options.device = device_.value().value_or(options.device);
  if (options.quant == "none") {
    options.double_quant.reset();
  } else if (!nested_by_default_) {
    options.double_quant = options.double_quant.value_or(false);
  }
  return options;
}

Model Loading::load_model() const {
  Model model = Model::load(name_, options());
  log::info("{}", summary_of(model.info()));
  return model;
}

}  // namespace kbit::cli
