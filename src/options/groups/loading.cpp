// The loading options, except for those that choose a quantization format.
#include <memory>
#include <string>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/strings.h"
#include "options/groups.h"
#include "options/setting.h"
#include "options/values.h"

namespace kbit::options {
namespace {

constexpr std::string_view kDevices = "auto|cpu|cuda|cuda:N|reference";

bool is_digits(std::string_view word) {
  return !word.empty() && word.find_first_not_of("0123456789") == std::string_view::npos;
}

std::string read_device(const Given& given) {
  constexpr std::string_view kGpu = "cuda:";
  const std::string device = ascii_lower(given.text);
  const bool is_numbered = device.starts_with(kGpu) && is_digits(device.substr(kGpu.size()));
  return is_numbered ? device : read_choice(given, kDevices);
}

/// Takes a device's name, a GPU's index, or either in the form {"": device}.
std::string read_device_map(Given given) {
  if (given.text.starts_with('{')) {
    const Json map = Json::parse(given.text, nullptr, /*allow_exceptions=*/false);
    if (map.size() != 1 || !map.contains("") || map.at("").is_structured())
      throw given.invalid("one device for the whole model");
    given.text = map.at("").is_string() ? map.at("").get<std::string>() : map.at("").dump();
  }
  if (is_digits(given.text)) given.text = "cuda:" + given.text;
  return read_device(given);
}

}  // namespace

Group precision_group(LoadOptions& o) {
  Group group{"Precision", Resume::by_effect};
  group.add("dtype", dtype(o.dtype),
            "Cast the weights before quantizing: {}; auto follows the checkpoint",
            {.aliases = {"torch-dtype"}});
  group.add("compute-dtype", dtype(o.compute_dtype),
            "The arithmetic of matmuls: {}; auto is the fastest and float32 the most precise. int8 "
            "layers quantize their activations under any of them",
            {.default_text = "auto"});
  group.add("skip-modules", names(o.skip_modules),
            "Modules to leave unquantized, besides the LM head. Whole parts of a path match, such "
            "as mlp or model.layers.1.mlp");
  group.add("keep-in-fp32", names(o.keep_in_fp32), "Modules to leave unquantized and in float32");
  group.add("quantize-head", flag(o.quantize_head), "Quantize the LM head too");
  group.add("quantize-sensitive", flag(o.quantize_sensitive),
            "Quantize tiny gate and router matrices too, as --quantization-config does");
  return group;
}

Group device_group(LoadOptions& o) {
  const auto choice = std::make_shared<Setting<std::string>>();
  Value device = one_of(kDevices, o.device, "NAME");
  device.store = [choice](const Given& given) { choice->set(read_device(given), given); };
  const auto device_map = [choice](const Given& given) {
    if (const std::string name = read_device_map(given); name != "auto") choice->set(name, given);
  };
  Group group{"Device"};
  group.add("device", device,
            "Where to compute: {}; auto takes a GPU if there is one, and reference is the slow "
            "back end for checks");
  group.add("device-map", {Type::any, "DEVICE", device_map},
            "transformers' name for --device; it must name one device for the whole model");
  group.add("threads", integer(o.threads, 0), "CPU threads to compute with",
            {.default_text = "one per core"});
  group.add("max-memory", byte_size(o.max_memory), "The memory budget, such as 4GB or 4GiB",
            {.default_text = "all available memory"});
  group.add("trust-remote-code", no_effect(Type::flag));
  group.add("enforce-eager", no_effect(Type::flag));
  group.add("low-cpu-mem-usage", no_effect(Type::flag));
  group.add("max-lora-rank", no_effect());
  group.add("attn-implementation", no_effect());
  group.add("block-size", no_effect());
  group.finish = [choice, &o] { o.device = choice->value().value_or(o.device); };
  return group;
}

Group tensor_parallel_group(LoadOptions& o) {
  Group group{"Tensor parallelism"};
  group.add("tensor-parallel-size", integer(o.tensor_parallel_size, 1),
            "Ranks to shard the model over, each with its own --threads and --max-memory. kbit "
            "starts them, unless mpirun or srun has",
            {.aliases = {"-tp"}});
  group.add("distributed-timeout-seconds", number(o.distributed_timeout_seconds),
            "Stop all ranks if one is silent for this many seconds");
  return group;
}

Group engine_group(LoadOptions& o) {
  Group group{"Engine"};
  group.add("max-model-len", integer(o.max_model_len, 1),
            "The context length in tokens, prompt and output together",
            {.default_text = "the model's own"});
  group.add("max-num-batched-tokens", integer(o.max_num_batched_tokens, 1),
            "Max tokens in one forward pass; longer prompts are prefilled in chunks",
            {.default_text = "512 on a CPU, up to 2048 on a GPU"});
  group.add("max-num-seqs", integer(o.max_num_seqs, 1), "Max sequences in one forward pass");
  group.add("kv-cache-dtype", one_of("auto|int8", o.kv_cache_dtype),
            "The type of the KV cache. auto is float16, or float32 under --compute-dtype float32; "
            "int8 takes about half the memory and needs a CPU");
  return group;
}

Group source_group(TokenizerOptions& o) {
  Group group{"Source"};
  group.add(
      "adapter", path("DIR|ID", o.adapter),
      "A PEFT adapter to apply; the quantization that it was trained with becomes the default",
      {.resume = Resume::by_effect});
  group.add("revision", text("NAME", o.revision), "The branch, tag or commit of a hub model",
            {.aliases = {"model-revision"}, .default_text = "main"});
  return group;
}

Group chat_template_group(TokenizerOptions& o) {
  Group group{"Chat template", Resume::by_effect};
  group.add("chat-template", path("FILE", o.chat_template),
            "A Jinja chat template: its file, or its text",
            {.aliases = {"chat-template-path"}, .default_text = "the model's own"});
  group.add("chat-template-kwargs", json_object(o.chat_template_kwargs),
            "Extra variables for the chat template");
  group.add("allow-special-tokens", flag(o.allow_special_tokens),
            "Tokenize the spelling of a special token in a chat message as that token");
  return group;
}

}  // namespace kbit::options
