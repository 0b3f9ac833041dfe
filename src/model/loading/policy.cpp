#include "model/loading/policy.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/message.h"
#include "base/strings.h"

namespace kbit {
namespace {

constexpr std::string_view kFromCheckpoint = "the checkpoint's config";

template <class T>
T option_value(std::string_view option, std::string_view value,
               std::initializer_list<std::pair<std::string_view, T>> choices) {
  std::vector<std::string_view> names;
  for (const auto& [name, choice] : choices) {
    if (name == value) return choice;
    names.push_back(name);
  }
  throw error("{} '{}' is not supported", option, value)
      .cure("choose one of {}", fmt::join(names, ", "));
}

Config read_json_or_file(const std::string& text) {
  const std::string origin = spell_options("--quantization-config");
  Config config =
      trim(text).starts_with('{') ? Config(parse_json(text, origin), origin) : Config::read(text);
  // A whole config.json will do too.
  return config.has("quantization_config") ? config.section("quantization_config") : config;
}

std::string four_bit_switch(bool on) {
  return on ? spell_options("--load-in-4bit") : spell_options("--no-load-in-4bit");
}

/// `source` is whatever chose the format.
void require_same_width(std::optional<bool> load_in_4bit, bool four, std::string_view source) {
  if (!load_in_4bit || *load_in_4bit == four) return;
  throw error("{} contradicts {}", four_bit_switch(*load_in_4bit), source)
      .cure("drop one of the two");
}

}  // namespace

std::string_view name_of(Compute compute) {
  return compute == Compute::fast ? "auto" : name_of(operand_type(compute));
}

QuantPolicy::QuantPolicy(const LoadOptions& options)
    : asked_{options.quant,          options.double_quant,  options.quant_block_size,
             options.int8_threshold, options.compute_dtype, options.load_in_4bit,
             options.quant_search},
      dtype_(option_value<std::optional<DType>>(spell_options("--dtype"), options.dtype,
                                                {{"auto", std::nullopt},
                                                 {"float32", DType::float32},
                                                 {"bfloat16", DType::bfloat16},
                                                 {"float16", DType::float16}})),
      dummy_weights_(option_value<bool>(spell_options("--load-format"), options.load_format,
                                        {{"auto", false}, {"dummy", true}})),
      quantize_head_(options.quantize_head),
      quantize_sensitive_(options.quantize_sensitive || !options.quantization_config.empty()) {
  skipped_.add(options.skip_modules, spell_options("--skip-modules"));
  kept_.add(options.keep_in_fp32, spell_options("--keep-in-fp32"));
  if (!options.quantization_config.empty()) merge_config(options.quantization_config);
  settle_quantization();
  if (!asked_.compute_dtype.empty()) {
    compute_ = option_value<Compute>(spell_options("--compute-dtype"), asked_.compute_dtype,
                                     {{"auto", Compute::fast},
                                      {"float32", Compute::float32},
                                      {"bfloat16", Compute::bfloat16},
                                      {"float16", Compute::float16}});
  }
}

void QuantPolicy::merge_config(const std::string& json_or_file) {
  const Config source = read_json_or_file(json_or_file);
  const QuantConfig config = read_users_quant_config(source);
  const Quantization how = config.quantization.value_or(Quantization());
  quantization_ = how;
  notes_ = unused_key_notes(source, how.storage);

  const bool four = is_four_bit(how.storage);
  require_same_width(asked_.load_in_4bit, four,
                     fmt::format("{}, which means {}", source.origin(), name_of(how.storage)));
  if (asked_.load_in_4bit == true && asked_.quant.empty() && !source.has("bnb_4bit_quant_type")) {
    asked_.quant = "nf4";
  }

  // An option may fill in for a key that is absent, but not contradict one that is there.
  const auto merge = [&](std::string_view option, auto given, const std::string& key, auto value) {
    if (given && *given != value && (key.empty() || source.has(key))) {
      throw error("{}{} contradicts {}, which means {}", option, *given, source.origin(), value)
          .cure("drop one of the two");
    }
    return given.value_or(value);
  };
  const auto if_given = [](const std::string& text) {
    return text.empty() ? std::nullopt : std::optional(text);
  };
  const bool both_four_bits = four && asked_.quant.ends_with('4');
  asked_.quant =
      merge(spell_options("--quant "), if_given(asked_.quant),
            both_four_bits ? "bnb_4bit_quant_type" : "", std::string(name_of(how.storage)));
  if (how.storage == Storage::int8) {
    asked_.int8_threshold = merge(spell_options("--int8-threshold "), asked_.int8_threshold,
                                  "llm_int8_threshold", how.int8_threshold);
  } else {
    asked_.double_quant = merge(spell_options("--double-quant "), asked_.double_quant,
                                "bnb_4bit_use_double_quant", how.double_quant);
    if (asked_.compute_dtype.empty()) {
      notes_.push_back(format_message(
          "computing in {}, as {} says; without bnb_4bit_compute_dtype, --compute-dtype auto "
          "is several times as fast",
          config.compute_dtype, source.origin()));
    }
    asked_.compute_dtype = merge(spell_options("--compute-dtype "), if_given(asked_.compute_dtype),
                                 "bnb_4bit_compute_dtype", config.compute_dtype);
  }

  kept_.add(config.keep_in_fp32, "keep_in_fp32_modules");
  if (!config.skip_modules) return;
  skipped_.add(*config.skip_modules, "llm_int8_skip_modules");
  if (!quantize_head_ && std::ranges::count(*config.skip_modules, "lm_head") == 0) {
    notes_.emplace_back(
        spell_options("the head stays unquantized, though llm_int8_skip_modules does not list it; "
                      "--quantize-head quantizes it"));
  }
}

void QuantPolicy::settle_quantization() {
  const char* fallback = asked_.load_in_4bit == false ? "none" : "nf4";
  const std::string quant = asked_.quant.empty() ? fallback : asked_.quant;
  const auto storage = option_value<std::optional<Storage>>(spell_options("--quant"), quant,
                                                            {{"nf4", Storage::nf4},
                                                             {"fp4", Storage::fp4},
                                                             {"int8", Storage::int8},
                                                             {"w4a16", Storage::w4a16},
                                                             {"fp8", Storage::fp8},
                                                             {"none", std::nullopt}});
  const bool four = storage && is_four_bit(*storage);
  require_same_width(asked_.load_in_4bit, four, spell_options("--quant ") + quant);
  const auto require = [&](bool given, std::string_view option, bool applies, std::string_view to) {
    if (!given || applies) return;
    throw error("{} applies to {}, but --quant is {}", option, to, quant)
        .cure("drop one of the two");
  };
  require(asked_.double_quant == true, spell_options("--double-quant"), four,
          storage == Storage::w4a16 ? "nf4 and fp4" : "4-bit weights");
  require(asked_.block_size.has_value(), spell_options("--quant-block-size"),
          storage && has_block_size(*storage), "4-bit weights");
  require(asked_.search == true, spell_options("--quant-search"),
          storage && has_quant_methods(*storage), "4-bit weights and fp8");
  require(quantize_head_, spell_options("--quantize-head"), storage.has_value(),
          "quantized models");
  require(quantize_sensitive_, spell_options("--quantize-sensitive"), storage.has_value(),
          "quantized models");
  // Without --quant, the checkpoint may yet turn out to be int8.
  require(asked_.int8_threshold.has_value(), spell_options("--int8-threshold"),
          storage == Storage::int8 || (four && asked_.quant.empty()), "int8");

  Quantization how = quantization_.value_or(Quantization());
  how.double_quant = asked_.double_quant.value_or(four && asked_.load_in_4bit != true);
  how.method = asked_.search == true ? QuantMethod::search : QuantMethod::plain;
  how.block_size = asked_.block_size.value_or(how.block_size);
  how.int8_threshold = asked_.int8_threshold.value_or(how.int8_threshold);
  if (!allows_block_size(storage.value_or(how.storage), how.block_size)) {
    throw error("--quant-block-size is {}", how.block_size)
        .cure("choose a power of two from 32 to 4096");
  }
  if (!std::isfinite(how.int8_threshold) || how.int8_threshold < 0) {
    throw error("--int8-threshold is {}", how.int8_threshold).cure("set it to 0 (off) or more");
  }
  how.storage = storage.value_or(how.storage);
  quantization_ = storage ? std::optional(how) : std::nullopt;
}

QuantPolicy QuantPolicy::as_stored() {
  LoadOptions options;
  options.quant = "none";
  options.compute_dtype = "float32";
  QuantPolicy policy(options);
  policy.asked_ = {};
  return policy;
}

bool QuantPolicy::default_to_none() {
  if (!asked_.quant.empty() || asked_.load_in_4bit || asked_.double_quant == true ||
      asked_.block_size || asked_.search == true || asked_.int8_threshold || quantize_head_ ||
      quantize_sensitive_) {
    return false;
  }
  quantization_.reset();
  return true;
}

QuantPolicy QuantPolicy::under(const QuantConfig& config) const {
  QuantPolicy policy = *this;
  Quantization how = config.quantization.value_or(Quantization());
  how.int8_threshold = asked_.int8_threshold.value_or(how.int8_threshold);
  policy.quantization_ = how;
  policy.quantize_head_ = config.skip_modules.has_value();
  policy.quantize_sensitive_ = true;
  policy.skipped_.add(config.skip_modules.value_or(std::vector<std::string>()), kFromCheckpoint);
  policy.kept_.add(config.keep_in_fp32, kFromCheckpoint);
  return policy;
}

bool QuantPolicy::lists(std::string_view module) const {
  return skipped_.find(module) != nullptr || kept_.find(module) != nullptr;
}

LoadOptions QuantPolicy::weight_options(const std::optional<Quantization>& actual) const {
  LoadOptions options;
  options.quant = actual ? name_of(actual->storage) : "none";
  if (actual && has_quant_methods(actual->storage)) {
    if (is_four_bit(actual->storage)) options.double_quant = actual->double_quant;
    if (has_block_size(actual->storage)) options.quant_block_size = actual->block_size;
    if (actual->method == QuantMethod::search) options.quant_search = true;
  } else if (actual) {
    options.int8_threshold = actual->int8_threshold;
  }
  for (const auto& selector : skipped_.all()) options.skip_modules.push_back(selector.name);
  for (const auto& selector : kept_.all()) options.keep_in_fp32.push_back(selector.name);
  options.quantize_head = actual && quantize_head_;
  options.quantize_sensitive = actual && actual->includes_sensitive;
  if (dtype_) options.dtype = name_of(*dtype_);
  return options;
}

ModuleTreatment QuantPolicy::choose(const ModuleSpec& module, std::string_view name) const {
  using enum ModuleTreatment::Kind;
  const bool is_head = module.id.name == ModuleName::head;
  for (const auto& [list, kind] : {std::pair{&kept_, keep_in_fp32}, {&skipped_, leave}}) {
    const auto* found = list->find(name);
    if (found == nullptr || (kind == leave && module.kind != ModuleKind::linear)) continue;
    return {kind, fmt::format("{} lists {}", found->option, found->name)};
  }
  if (module.kind == ModuleKind::norm) return {leave, "norms are not quantized"};
  if (module.kind == ModuleKind::raw) return {leave, "a bare parameter keeps its type"};
  if (module.kind == ModuleKind::convolution) return {leave, "convolutions are not quantized"};
  if (module.kind == ModuleKind::embedding) return {leave, "embeddings are only looked up"};
  if (!quantization_) return {leave, spell_options("--quant none")};
  if (module.is_router) return {leave, "routers are not quantized"};
  if (module.is_sensitive && !quantize_sensitive_) return {leave, "tiny and sensitive to error"};
  if (is_head && !quantize_head_) return {leave, "the head is protected"};
  return {quantize, is_head ? spell_options("--quantize-head") : "a linear layer"};
}

std::vector<std::string> QuantPolicy::unmatched_names(
    const std::vector<std::string>& modules) const {
  std::vector<std::string> warnings;
  for (const auto* list : {&skipped_, &kept_}) {
    for (const auto& selector : list->unmatched(modules)) {
      warnings.push_back(fmt::format(
          "'{}' in {} matches no module; names match by whole parts of a path such as '{}'",
          selector.name, selector.option, modules.at(modules.size() / 2)));
    }
  }
  return warnings;
}

std::vector<std::string> QuantPolicy::overruled_by(const Quantization& actual) const {
  std::vector<std::string> options;
  if (!asked_.quant.empty() && asked_.quant != name_of(actual.storage)) {
    options.push_back(spell_options("--quant ") + asked_.quant);
  }
  if (asked_.load_in_4bit && *asked_.load_in_4bit != is_four_bit(actual.storage)) {
    options.push_back(four_bit_switch(*asked_.load_in_4bit));
  }
  if (asked_.double_quant.value_or(actual.double_quant) != actual.double_quant) {
    options.emplace_back(actual.double_quant ? spell_options("--no-double-quant")
                                             : spell_options("--double-quant"));
  }
  if (asked_.block_size &&
      (asked_.block_size != actual.block_size || !has_block_size(actual.storage))) {
    options.emplace_back(spell_options("--quant-block-size"));
  }
  const bool is_searched = actual.method != QuantMethod::plain;
  if (asked_.search.value_or(is_searched) != is_searched)
    options.emplace_back(is_searched ? spell_options("--no-quant-search")
                                     : spell_options("--quant-search"));
  if (asked_.int8_threshold && actual.storage != Storage::int8)
    options.emplace_back(spell_options("--int8-threshold"));
  return options;
}

}  // namespace kbit
