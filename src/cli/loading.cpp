#include "cli/loading.h"

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/log.h"
#include "base/os/machine.h"
#include "base/strings.h"
#include "cli/output.h"
#include "kbit/ranks.h"

namespace kbit::cli {
namespace {

constexpr int kUnquantized = 0;

std::string read_device(const Given& given) {
  const std::string device = ascii_lower(given.text);
  constexpr std::string_view kGpu = "cuda:";
  const bool is_numbered = device.starts_with(kGpu) && device.size() > kGpu.size() &&
                           device.find_first_not_of("0123456789", kGpu.size()) == std::string::npos;
  return is_numbered ? device : read_choice(given, "auto|cpu|cuda|cuda:N|reference");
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

/// Keys of BitsAndBytesConfig that people try as options.
Options misnamed_loading_options() {
  return {
      {"bnb-4bit-compute-dtype", misnamed(Arity::one, "--compute-dtype")},
      {"bnb-4bit-use-double-quant", misnamed(Arity::toggle, "--double-quant")},
      {"bnb-4bit-quant-storage", misnamed(Arity::one, "that key in --quantization-config")},
      {"llm-int8-threshold", misnamed(Arity::one, "--int8-threshold")},
      {"llm-int8-skip-modules", misnamed(Arity::several, "--skip-modules")},
      {"keep-in-fp32-modules", misnamed(Arity::several, "--keep-in-fp32")},
  };
}

}  // namespace

std::string read_dtype(Given given) {
  if (given.text.starts_with("torch.")) given.text.erase(0, given.text.find('.') + 1);
  if (given.text == "half") return "float16";
  if (given.text == "float") return "float32";
  return read_choice(given, "auto|float32|bfloat16|float16");
}

Loading::Loading(Parser& parser, Scope scope, LoadOptions defaults)
    : options_(std::move(defaults)) {
  parser.positional({"model",
                     text("MODEL", name_),
                     "A Hugging Face id, or a folder that holds a checkpoint or an adapter",
                     {"model-name-or-path"}},
                    Parser::Need::required);
  const auto add = [&](Scope needed, std::string_view title, Options options) {
    if (scope < needed) {
      for (Option& option : options) {
        option.value = no_effect(option.value.arity);
        option.help.clear();
        if (option.name != "tensor-parallel-size") continue;
        option.value.store = [this, note = option.value.store](const Given& given) {
          idle_tensor_parallel_size_ = read_int(given, 1);
          note(given);
        };
      }
    }
    parser.section(title, options);
  };
  add(Scope::weights, "Weights", weight_options());
  add(Scope::weights, "What stays in high precision", precision_options());
  add(Scope::weights, "Machine", machine_options());
  add(Scope::plan, "Ranks", rank_options());
  add(Scope::plan, "Limits", limit_options(scope));
  add(Scope::tokenizer, "Source and chat template", tokenizer_options());
  add(Scope::weights, "As in TRL and vLLM", options_of_other_tools());
  parser.section("", misnamed_loading_options());
}

Options Loading::weight_options() {
  const auto quant = [this](const Given& given) {
    const std::string type = read_choice(given, "nf4|fp4|int8|none");
    unquantized_ = type == "none";
    if (type == "none" || type == "int8") return set_bits(type == "none" ? kUnquantized : 8, given);
    set_bits(4, given);
    four_bit_type_.set(type, given);
  };
  const auto double_quant = [this](const Given& given) {
    options_.double_quant = read_bool(given);
    if (*options_.double_quant) set_bits(4, given);
  };
  const auto block_size = [this](const Given& given) {
    options_.quant_block_size = std::stoi(read_choice(given, "32|64|128|256|512|1024|2048|4096"));
  };
  const auto dtype = [this](const Given& given) { options_.dtype = read_dtype(given); };
  const auto compute_dtype = [this](const Given& given) {
    options_.compute_dtype = read_dtype(given);
  };
  const auto load_format = [this](const Given& given) {
    const std::string format = read_choice(given, "auto|safetensors|bitsandbytes|dummy");
    if (format == "bitsandbytes") any_format_ = given;
    if (format == "dummy") options_.load_format = format;
  };
  return {
      {"quant",
       {Arity::one, "nf4|fp4|int8|none", quant},
       "How to store the layers' matrices (a quantized checkpoint's or "
       "an adapter's own; none for export, and for what merge wrote; otherwise nf4)"},
      {"double-quant",
       {Arity::toggle, "", double_quant},
       "In 4 bits, quantize the scales too (on)",
       {"use-bnb-nested-quant"}},
      {"quant-block-size",
       {Arity::one, "N", block_size},
       "In 4 bits, weights that share a scale: a power of two from 32 to 4096 (64)"},
      {"quant-search", toggle(options_.quant_search),
       "In 4 bits, search each block's scale: less error in the same format, but no longer "
       "bitsandbytes' own codes"},
      {"int8-threshold", real(options_.int8_threshold, 0),
       "In int8, activations this large are not rounded; 0 rounds all (6)"},
      {"quantization-config", text("FILE|JSON", options_.quantization_config),
       "A BitsAndBytesConfig, with its keys and its defaults"},
      {"dtype",
       {Arity::one, "TYPE", dtype},
       "Cast the weights first: float32, bfloat16, float16, or auto to follow the checkpoint",
       {"torch-dtype"}},
      {"compute-dtype",
       {Arity::one, "TYPE", compute_dtype},
       "Arithmetic: auto (fastest), float32 (most precise), bfloat16 or float16. int8 layers round "
       "activations under any of them (auto)"},
      {"load-format",
       {Arity::one, "auto|dummy", load_format},
       "dummy makes random weights from config.json alone"},
  };
}

Options Loading::precision_options() {
  return {
      {"skip-modules", names(options_.skip_modules),
       "Leave these unquantized, besides the head. Whole parts of a path match: mlp, "
       "model.layers.1.mlp"},
      {"keep-in-fp32", names(options_.keep_in_fp32), "Leave these unquantized, and in float32"},
      {"quantize-head", toggle(options_.quantize_head), "Quantize the output head too"},
  };
}

Options Loading::machine_options() {
  const auto device = [this](const Given& given) { device_.set(read_device(given), given); };
  return {
      {"device",
       {Arity::one, "NAME", device},
       "auto, cpu, cuda, cuda:N, or the slow reference (auto)"},
      {"threads", integer(options_.threads, 0), "Threads to compute with (one for each core)"},
      {"max-memory", byte_size(options_.max_memory),
       "Memory to stay within, such as 4GB or 4GiB (all that is available)"},
  };
}

Options Loading::rank_options() {
  return {
      {"tensor-parallel-size",
       integer(options_.tensor_parallel_size, 1),
       "Processes that divide the model, each with its own --threads and --max-memory. They start "
       "by themselves, or are those of mpirun or srun (1)",
       {"-tp"}},
      {"distributed-timeout-seconds", number(options_.distributed_timeout_seconds),
       "All ranks stop if one is silent for so long (30)"},
  };
}

Options Loading::limit_options(Scope scope) {
  Option context{"max-model-len", integer(options_.max_model_len, 1),
                 "Context in tokens, prompt and answer together (the model's own)"};
  if (scope == Scope::plan) {
    context.aliases = {"context"};
    context.help += ". Also --context";
  }
  return {
      context,
      {"max-num-batched-tokens", integer(options_.max_num_batched_tokens, 1),
       fmt::format("Most tokens in one forward pass ({})", options_.max_num_batched_tokens)},
      {"max-num-seqs", integer(options_.max_num_seqs, 1),
       fmt::format("Most sequences in one forward pass ({})", options_.max_num_seqs)},
      {"speculative", toggle(options_.speculative),
       "Guess tokens from earlier text where that saves time; it changes no answer (on, on a CPU)"},
      {"kv-cache-dtype", one_of("auto|int8", "auto|int8", options_.kv_cache_dtype),
       "int8 nearly halves the cache, on a CPU (auto: float16, or float32 with that arithmetic)"},
  };
}

Options Loading::tokenizer_options() {
  return {
      {"adapter", text("DIR|ID", options_.adapter),
       "A PEFT adapter to apply, with its quantization as the default"},
      {"revision",
       text("NAME", options_.revision),
       "Branch, tag or commit of a hub model (main)",
       {"model-revision"}},
      {"chat-template",
       text("FILE", options_.chat_template),
       "A Jinja template to use in place of the model's own",
       {"chat-template-path"}},
      {"chat-template-kwargs", text("JSON", options_.chat_template_kwargs),
       "Further variables for the template"},
      {"allow-special-tokens", toggle(options_.allow_special_tokens),
       "Let a special token's spelling in a chat message become that token"},
  };
}

Options Loading::options_of_other_tools() {
  const auto load_in_4bit = [this](const Given& given) {
    load_in_4bit_ = read_bool(given);
    *load_in_4bit_ ? set_bits(4, given) : four_bits_.set(false, given);
  };
  const auto load_in_8bit = [this](const Given& given) {
    read_bool(given) ? set_bits(8, given) : eight_bits_.set(false, given);
  };
  const auto quant_type = [this](const Given& given) {
    four_bit_type_.set(read_choice(given, "nf4|fp4"), given);
  };
  const auto quantization = [this](const Given& given) {
    read_choice(given, "bitsandbytes");
    any_format_ = given;
  };
  const auto device_map = [this](const Given& given) {
    const std::string device = read_device_map(given);
    if (device != "auto") device_.set(device, given);
  };
  return {
      {"load-in-4bit", {Arity::toggle, "", load_in_4bit}, "NF4 without double quantization"},
      {"load-in-8bit", {Arity::toggle, "", load_in_8bit}, "The same as --quant int8"},
      {"bnb-4bit-quant-type",
       {Arity::one, "nf4|fp4", quant_type},
       "The type of 4-bit weights (nf4)"},
      {"quantization", {Arity::one, "bitsandbytes", quantization}, "Quantize, as kbit does anyway"},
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
  if (eight_bits_.value() == true) return "int8";
  if (four_bits_.value() != false) return four_bit_type_.value().value_or("");
  if (!any_format_) return "none";
  const Given& denial = four_bits_.source();
  if (any_format_->from_file == denial.from_file) {
    throw contradiction(denial.describe(), any_format_->describe());
  }
  return denial.from_file ? "" : "none";
}

LoadOptions Loading::options() const {
  LoadOptions options = options_;
  options.quant = quant();
  options.device = device_.value().value_or(options.device);
  if (options.quant == "none" || options.quant == "int8") {
    // It is off, or else it came from a file that the command line overrode.
    options.double_quant.reset();
    if (four_bit_type_.value()) {
      log::info("note: {} has no effect without 4-bit weights", four_bit_type_.source().describe());
    }
  }
  // What TRL's switch implies is only a default, so it goes on under its own name.
  if (load_in_4bit_ == true && four_bits_.value() == true) options.load_in_4bit = true;
  if (load_in_4bit_ == false && options.quant == "none" && !unquantized_) {
    options.load_in_4bit = false;
    options.quant.clear();
  }
  return options;
}

void Loading::join_ranks(int data_parallel_size) const {
  kbit::join_ranks(options_, data_parallel_size);
}

bool Loading::leaves_work_to_first_rank() const {
  for (const auto& [size_name, name] : {std::pair{"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"},
                                        {"PMI_SIZE", "PMI_RANK"},
                                        {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID"}}) {
    const std::optional<std::string> size = environment(size_name);
    if (!size) continue;
    const int rank = to_number<int>(environment(name).value_or("")).value_or(0);
    if (rank == 0 || to_number<int>(*size) != idle_tensor_parallel_size_) return false;
    log::warning("{} is {}, so this process writes nothing; rank 0 does all the work", name, rank);
    return true;
  }
  return false;
}

Model Loading::load_model() const {
  Model model = Model::load(name_, options());
  log_loaded(model.info());
  return model;
}

void Loading::log_loaded(const ModelInfo& info) {
  const std::string ranks = info.tensor_parallel_size > 1
                                ? fmt::format(" on each of {} ranks", info.tensor_parallel_size)
                                : "";
  const bool is_gpu = info.device.starts_with("cuda");
  const std::string where = is_gpu ? fmt::format("{} ({})", info.device, info.isa) : info.isa;
  log::info("{}, {}; {}, {}{}; loaded in {:.2f} s", describe_briefly(info),
            format_bytes(info.memory_bytes), where.empty() ? info.device : where,
            counted(info.threads, "thread"), ranks, info.load_seconds);
}

}  // namespace kbit::cli
