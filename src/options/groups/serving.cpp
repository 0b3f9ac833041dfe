// The options of the server. They have vLLM's names wherever vLLM has the option.
#include <memory>
#include <string>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "options/groups.h"
#include "options/values.h"

namespace kbit::options {
namespace {

/// Takes NAME=DIR, or vLLM's JSON object with a name and a path.
LoraModule read_lora_module(const Given& given) {
  LoraModule module;
  if (given.text.starts_with('{')) {
    const Json json = Json::parse(given.text, nullptr, /*allow_exceptions=*/false);
    const auto member = [&](const char* key) {
      return json.contains(key) && json[key].is_string() ? json[key].get<std::string>() : "";
    };
    module = {member("name"), member("path")};
  } else if (const size_t equals = given.text.find('='); equals != std::string::npos) {
    module = {given.text.substr(0, equals), given.text.substr(equals + 1)};
  }
  if (module.name.empty() || module.path.empty()) throw given.invalid("NAME=DIR");
  return module;
}

}  // namespace

Group network_group(ServeOptions& o) {
  // vLLM takes the origins as a JSON list.
  const auto origins = [&o](Given given) {
    if (given.text.starts_with('['))
      std::erase_if(given.text, [](char c) { return c == '"' || c == '\''; });
    if (given.text.starts_with('[') && given.text.ends_with(']'))
      given.text = given.text.substr(1, given.text.size() - 2);
    names(o.allowed_origins).store(given);
  };
  Group group{"Server"};
  group.add("host", text("ADDRESS", o.host),
            "The address to listen on; a loopback address serves this machine only");
  group.add("port", integer(o.port, 0), "The port to listen on; 0 picks a free one");
  group.add("api-key", texts("KEY", o.api_key), "API keys, one of which each request must present",
            {.default_text = "KBIT_API_KEY or VLLM_API_KEY, if set"});
  group.add("allowed-origins", {Type::names, "ORIGIN...", origins},
            "CORS origins whose pages may call the server, or * for all");
  group.add("served-model-name", texts("NAME", o.served_model_name),
            "The model's names in requests", {.default_text = "MODEL"});
  group.add("override-generation-config", json_object(o.override_generation_config),
            "Sampling defaults that replace those of generation_config.json");
  group.add("max-queued-seqs", integer(o.max_queued_seqs, 0),
            "Max sequences in the waiting queue; further requests get status 429");
  group.add("max-body-size", byte_size(o.max_body_size), "Max size of a request's body");
  group.add("idle-timeout", number(o.idle_timeout),
            "Seconds that a client may take to send a request, or may stop reading its response");
  group.add("shutdown-timeout", number(o.shutdown_timeout),
            "Seconds that running requests get to finish after SIGTERM");
  return group;
}

Group served_adapter_group(ServeOptions& o) {
  const auto module = [&o](const Given& g) { o.lora_modules.push_back(read_lora_module(g)); };
  const auto enabled = std::make_shared<bool>(true);
  Group group{"LoRA adapters"};
  group.add("lora-modules", {Type::texts, "NAME=DIR...", module},
            "Adapters to serve; a request chooses one by its model field");
  group.add("max-loras", integer(o.max_loras, 1), "Max adapters in one batch",
            {.default_text = "no limit"});
  group.add("runtime-lora-dir", path("DIR", o.runtime_lora_dir),
            "Let requests load adapters from within this folder, and unload them");
  group.add("enable-lora", flag(*enabled),
            "vLLM's flag to allow adapters, which kbit does not need");
  group.finish = [enabled, &o] {
    if (*enabled) return;
    if (!o.lora_modules.empty()) throw contradiction("--no-enable-lora", "--lora-modules");
    if (!o.runtime_lora_dir.empty()) throw contradiction("--no-enable-lora", "--runtime-lora-dir");
  };
  return group;
}

Group output_parser_group(ServeOptions& o) {
  Group group{"Tool calls and reasoning"};
  group.add("enable-auto-tool-choice", flag(o.enable_auto_tool_choice),
            "Let the model decide whether to call a tool");
  group.add("tool-call-parser",
            one_of("auto|hermes|llama3_json|mistral|qwen3_coder|qwen3_xml|gemma4|openai|"
                   "muse_glimmer|glm4|glm45|glm47|lfm2|olmo3|deepseek_v3|deepseek_v31",
                   o.tool_call_parser, "NAME"),
            "The format of tool calls: {}; auto follows the chat template");
  group.add("reasoning-parser",
            one_of("auto|none|gemma4|openai_gptoss|muse_glimmer|mistral|qwen3|deepseek_r1|glm45|"
                   "nemotron_v3|olmo3",
                   o.reasoning_parser, "NAME"),
            "The format of reasoning: {}; auto follows the chat template, and the last five mean "
            "<think> tags");
  return group;
}

Group kv_cache_group(ServeOptions& o) {
  Group group{"KV cache"};
  group.add("enable-prefix-caching", flag(o.enable_prefix_caching),
            "Reuse the KV cache of prompts that start alike");
  group.add("kv-cache-memory-bytes", byte_size(o.kv_cache_memory_bytes), "The size of the KV cache",
            {.default_text = "on a CPU, up to a quarter of the memory that the model leaves"});
  group.add("gpu-memory-utilization", number(o.gpu_memory_utilization, 0.01, 1),
            "The fraction of the GPU's free memory to use");
  return group;
}

Group other_vllm_group() {
  Group group;
  group.add("enable-chunked-prefill", no_effect(Type::flag));
  group.add("disable-log-requests", no_effect(Type::flag));
  group.add("disable-uvicorn-access-log", no_effect(Type::flag));
  group.add("uvicorn-log-level", no_effect());
  group.add("fully-sharded-loras", no_effect(Type::flag));
  group.add("max-cpu-loras", no_effect());
  group.add("swap-space", no_effect());
  group.add("disable-log-stats", misnamed("use --quiet", Type::flag));
  group.add("default-chat-template-kwargs", misnamed("use --chat-template-kwargs"));
  return group;
}

}  // namespace kbit::options
