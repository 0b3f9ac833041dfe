// The options that choose a quantization format, under kbit's names and those of TRL and vLLM.
#include <memory>
#include <optional>
#include <string>

#include "base/log.h"
#include "options/groups.h"
#include "options/setting.h"
#include "options/values.h"

namespace kbit::options {
namespace {

constexpr std::string_view kFourBitTypes = "nf4|fp4";
constexpr std::string_view kVllmFormats = "bitsandbytes|fp8";
constexpr std::string_view kBlockSizes = "32|64|128|256|512|1024|2048|4096";
constexpr std::string_view kLoadFormats = "auto|dummy|safetensors|bitsandbytes";

/// Collects what the options say about the format, and resolves it into `LoadOptions::quant`.
struct FormatChoice {
  // The two widths are separate, because TRL's flags can rule out one without choosing the other.
  Setting<bool> four_bits;
  Setting<bool> eight_bits;
  Setting<std::string> four_bit_type;
  /// What `--quant` names, if that is none of bitsandbytes' formats.
  Setting<std::string> other_format;
  /// vLLM's request for any of bitsandbytes' formats.
  std::optional<Given> any_format;
  std::optional<bool> load_in_4bit;

  /// 0 bits means none of bitsandbytes' formats.
  void set_bits(int bits, const Given& given) {
    four_bits.set(bits == 4, given);
    eight_bits.set(bits == 8, given);
  }

  void set_format(const Given& given) {
    const std::string format = read_choice(given, kQuantFormats);
    const bool is_four_bit = format == "nf4" || format == "fp4";
    if (format == "int8") return set_bits(8, given);
    set_bits(is_four_bit ? 4 : 0, given);
    (is_four_bit ? four_bit_type : other_format).set(format, given);
  }

  std::string quant() const {
    if (eight_bits.value() == true) return "int8";
    if (four_bits.value() != false) return four_bit_type.value().value_or("");
    std::string other = other_format.value().value_or("none");
    if (!any_format) return other;
    const Given& denial = four_bits.given();
    if (any_format->source == denial.source)
      throw contradiction(denial.describe(), any_format->describe());
    return denial.source == Source::config_file ? "" : other;
  }

  void resolve(LoadOptions& o) const {
    o.quant = quant();
    if (!o.quant.empty() && o.quant != "nf4" && o.quant != "fp4") {
      // Double quantization is off, or comes from a config file that the command line overrode.
      o.double_quant.reset();
      if (four_bit_type.value()) {
        log::info("note: {} has no effect without {}4-bit weights",
                  four_bit_type.given().describe(), o.quant == "w4a16" ? "bitsandbytes' " : "");
      }
    }
    // TRL's flag only changes defaults, so it is passed on in its own field.
    if (load_in_4bit == true && four_bits.value() == true) o.load_in_4bit = true;
    if (load_in_4bit == false && o.quant == "none" && !other_format.value()) {
      o.load_in_4bit = false;
      o.quant.clear();
    }
  }
};

}  // namespace

Group quantization_group(LoadOptions& o) {
  const auto choice = std::make_shared<FormatChoice>();
  const Value quant{.placeholder = std::string(kQuantFormats),
                    .store = [choice](const Given& given) { choice->set_format(given); },
                    .choices = split_choices(kQuantFormats)};
  const auto double_quant = [choice](const Given& given) {
    if (read_bool(given)) choice->set_bits(4, given);
    return read_bool(given);
  };
  const auto block_size = [](const Given& g) { return std::stoi(read_choice(g, kBlockSizes)); };
  Value load_format = field(Type::text, "FORMAT", o.load_format, [choice](const Given& given) {
    const std::string format = read_choice(given, kLoadFormats);
    if (format == "bitsandbytes") choice->any_format = given;
    return format == "dummy" ? "dummy" : "auto";
  });
  load_format.choices = split_choices(kLoadFormats);
  const auto load_in_4bit = [choice](const Given& given) {
    choice->load_in_4bit = read_bool(given);
    *choice->load_in_4bit ? choice->set_bits(4, given) : choice->four_bits.set(false, given);
  };
  const auto load_in_8bit = [choice](const Given& given) {
    read_bool(given) ? choice->set_bits(8, given) : choice->eight_bits.set(false, given);
  };
  const auto quant_type = [choice](const Given& given) {
    choice->four_bit_type.set(read_choice(given, kFourBitTypes), given);
  };
  const auto any_format = [choice](const Given& given) {
    if (read_choice(given, kVllmFormats) == "fp8") return choice->set_format(given);
    choice->any_format = given;
  };
  // Checkpoints record a digest of the format that these options give each module.
  Group group{"Quantization", Resume::by_effect};
  group.add("quant", quant,
            "The format of the linear layers' weights. w4a16 and fp8 are saved as "
            "compressed-tensors, for vLLM",
            {.default_text = "that of a quantized checkpoint or an adapter; none for merge, export "
                             "and merged models; otherwise nf4"});
  group.add("double-quant", field(Type::flag, "", o.double_quant, double_quant),
            "Quantize the scales of NF4 and FP4 too",
            {.aliases = {"use-bnb-nested-quant"}, .default_text = "on"});
  group.add(
      "quant-block-size", field(Type::integer, "N", o.quant_block_size, block_size),
      "4-bit weights per scale: a power of two from 32 to 4096",
      {.default_text = "64; for w4a16, the largest of 128, 64 and 32 that divides the widths"});
  group.add(
      "quant-search", flag(o.quant_search),
      "Search for the best scale of each 4-bit block or FP8 row. The format stays the same and the "
      "error falls, but the codes differ from bitsandbytes'");
  group.add("int8-threshold", number(o.int8_threshold),
            "The LLM.int8 outlier threshold: activations of this magnitude or more stay in "
            "floating point; 0 quantizes all",
            {.default_text = "6"});
  group.add("quantization-config", text("FILE|JSON", o.quantization_config, Type::json),
            "A BitsAndBytesConfig, with transformers' keys and defaults");
  group.add("load-format", load_format,
            "dummy makes random weights from config.json alone; vLLM's safetensors and "
            "bitsandbytes are accepted too");
  group.add("load-in-4bit", {Type::flag, "", load_in_4bit},
            "Use TRL's 4-bit defaults: NF4 without double quantization");
  group.add("load-in-8bit", {Type::flag, "", load_in_8bit}, "TRL's name for --quant int8");
  group.add(
      "bnb-4bit-quant-type",
      {.placeholder = "nf4|fp4", .store = quant_type, .choices = split_choices(kFourBitTypes)},
      "TRL's name for the format of 4-bit weights", {.default_text = "nf4"});
  group.add("quantization",
            {.placeholder = std::string(kVllmFormats),
             .store = any_format,
             .choices = split_choices(kVllmFormats)},
            "vLLM's way to ask for a quantized format", {.default_text = "unset"});
  group.add("bnb-4bit-compute-dtype", misnamed("use --compute-dtype"));
  group.add("bnb-4bit-use-double-quant", misnamed("use --double-quant", Type::flag));
  group.add("bnb-4bit-quant-storage", misnamed("use that key in --quantization-config"));
  group.add("llm-int8-threshold", misnamed("use --int8-threshold"));
  group.add("llm-int8-skip-modules", misnamed("use --skip-modules", Type::names));
  group.add("keep-in-fp32-modules", misnamed("use --keep-in-fp32", Type::names));
  group.finish = [choice, &o] { choice->resolve(o); };
  return group;
}

}  // namespace kbit::options
