#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/os/machine.h"
#include "base/strings.h"
#include "cli/commands/commands.h"
#include "cli/loading.h"
#include "cli/output.h"
#include "cli/signals.h"
#include "kbit/server.h"

namespace kbit::cli {
namespace {

/// NAME=DIR, or vLLM's JSON object with a name and a path.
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

Options network_options(ServeOptions& options) {
  // vLLM takes a JSON list.
  const auto origins = [&](Given given) {
    if (given.text.starts_with('['))
      std::erase_if(given.text, [](char c) { return c == '"' || c == '\''; });
    if (given.text.starts_with('[') && given.text.ends_with(']'))
      given.text = given.text.substr(1, given.text.size() - 2);
    names(options.allowed_origins).store(given);
  };
  return {
      {"host", text("ADDRESS", options.host), "Where to listen (127.0.0.1: this machine only)"},
      {"port", integer(options.port, 0), "0 picks a free one (8000)"},
      {"api-key", texts("KEY", options.api_key),
       "Requests must bring one of these (KBIT_API_KEY or VLLM_API_KEY, if set)"},
      {"allowed-origins",
       {Arity::several, "ORIGIN...", origins},
       "Sites whose pages may call the server, or * for all (none)"},
      {"served-model-name", texts("NAME", options.served_model_name),
       "What requests call the model (MODEL)"},
      {"max-queued-seqs", integer(options.max_queued_seqs, 0),
       "Sequences that may wait for the batch; more get status 429 (512)"},
      {"max-body-size", byte_size(options.max_body_size), "The largest request (16MiB)"},
      {"idle-timeout", number(options.idle_timeout),
       "Seconds that a client may take to send a request, or stop reading (60)"},
      {"shutdown-timeout", number(options.shutdown_timeout),
       "Seconds that SIGTERM leaves to the requests under way (30)"},
  };
}

Options adapter_options(ServeOptions& options, bool& enable_lora) {
  const auto module = [&](const Given& given) {
    options.lora_modules.push_back(read_lora_module(given));
  };
  return {
      {"lora-modules",
       {Arity::several, "NAME=DIR...", module},
       "Adapters, which a request chooses by its model"},
      {"max-loras", integer(options.max_loras, 1), "Most adapters in one batch (no limit)"},
      {"runtime-lora-dir", text("DIR", options.runtime_lora_dir),
       "Let requests load adapters from within this folder, and unload them"},
      {"enable-lora", toggle(enable_lora), "Not needed: adapters are always enabled"},
  };
}

Options parser_options(ServeOptions& options) {
  return {
      {"enable-auto-tool-choice", toggle(options.enable_auto_tool_choice),
       "Let the model decide whether to call a tool (on)"},
      {"tool-call-parser",
       one_of("NAME", "auto|hermes|llama3_json|mistral|glm4", options.tool_call_parser),
       "hermes, llama3_json, mistral or glm4 (what the chat template implies)"},
      {"reasoning-parser",
       one_of("NAME", "auto|none|qwen3|deepseek_r1|glm45", options.reasoning_parser),
       "none, or qwen3, deepseek_r1 or glm45 for <think> tags (what the chat template implies)"},
  };
}

Options cache_options(ServeOptions& options) {
  return {
      {"enable-prefix-caching", toggle(options.enable_prefix_caching),
       "Compute the common start of prompts only once (on)"},
      {"kv-cache-memory-bytes", byte_size(options.kv_cache_memory_bytes),
       "The size of the cache (on a CPU, up to a quarter of the memory that is left)"},
      {"gpu-memory-utilization", real(options.gpu_memory_utilization, 0.01F, 1),
       "The share of a GPU's free memory to use (0.9)"},
  };
}

Options idle_options_of_vllm() {
  return {
      {"enable-chunked-prefill", no_effect(Arity::toggle)},
      {"disable-log-requests", no_effect(Arity::toggle)},
      {"disable-uvicorn-access-log", no_effect(Arity::toggle)},
      {"uvicorn-log-level", no_effect(Arity::one)},
      {"fully-sharded-loras", no_effect(Arity::toggle)},
      {"max-cpu-loras", no_effect(Arity::one)},
      {"swap-space", no_effect(Arity::one)},
      {"disable-log-stats", misnamed(Arity::toggle, "--quiet")},
      {"default-chat-template-kwargs", misnamed(Arity::one, "--chat-template-kwargs")},
  };
}

}  // namespace

void serve_command(Parser& parser) {
  ServeOptions options;
  bool enable_lora = true;
  parser.section("Server", network_options(options));
  parser.section("Adapters", adapter_options(options, enable_lora));
  parser.section("Tools and reasoning", parser_options(options));
  parser.section("Cache", cache_options(options));
  parser.section("", idle_options_of_vllm());
  Loading loading(parser, Loading::Scope::model, options);
  parser.example("HuggingFaceTB/SmolLM2-1.7B-Instruct");
  parser.example("./my-adapter --port 8080");
  parser.example("HuggingFaceTB/SmolLM2-1.7B-Instruct --lora-modules sql=./sql support=./support");
  if (!parser.parse()) return;
  loading.join_ranks();

  if (!enable_lora && !options.lora_modules.empty())
    throw contradiction("--no-enable-lora", "--lora-modules");
  if (!enable_lora && !options.runtime_lora_dir.empty())
    throw contradiction("--no-enable-lora", "--runtime-lora-dir");
  for (const char* variable : {"KBIT_API_KEY", "VLLM_API_KEY"}) {
    if (const auto key = environment(variable); key && options.api_key.empty())
      options.api_key = {*key};
  }
  if (environment("VLLM_ALLOW_RUNTIME_LORA_UPDATING") && options.runtime_lora_dir.empty())
    log::info("note: VLLM_ALLOW_RUNTIME_LORA_UPDATING has no effect here; use --runtime-lora-dir");
  LoadOptions load = loading.options();
  load.kv_cache_memory_bytes = options.kv_cache_memory_bytes;
  load.gpu_memory_utilization = options.gpu_memory_utilization;
  static_cast<LoadOptions&>(options) = std::move(load);

  Server server(loading.name(), options);
  const TerminationHandler on_termination([&] { server.drain(); });
  const ModelInfo& info = server.info();
  if (!info.device.starts_with("cuda")) parser.note_unused("gpu-memory-utilization", "on a CPU");
  Loading::log_loaded(info);
  log::info("serving {}, with a context of {} tokens and a cache of {}", first_few(server.models()),
            info.context, server.cache_tokens());
  if (parser.json()) {
    print_json({{"url", server.url()},
                {"port", server.port()},
                {"models", server.models()},
                {"cache_tokens", server.cache_tokens()},
                {"model", describe_as_json(info)}});
  } else {
    print(fmt::format("The API is at {0}/v1, and a chat page at {0}/\n", server.url()));
  }
  server.run();
}

}  // namespace kbit::cli
