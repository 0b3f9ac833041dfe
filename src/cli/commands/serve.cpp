#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/os/machine.h"
#include "base/strings.h"
#include "cli/commands/commands.h"
#include "cli/commands/loading.h"
#include "cli/output.h"
#include "cli/signals.h"
#include "kbit/ranks.h"
#include "kbit/server.h"

namespace kbit::cli {
namespace {

void serve_model(options::ServeArguments& arguments, const Parser& parser) {
  ServeOptions& options = arguments.options;
  join_ranks(options);
  for (const char* variable : {"KBIT_API_KEY", "VLLM_API_KEY"}) {
    if (const auto key = environment(variable); key && options.api_key.empty())
      options.api_key = {*key};
  }
  if (environment("VLLM_ALLOW_RUNTIME_LORA_UPDATING") && options.runtime_lora_dir.empty())
    log::info("note: VLLM_ALLOW_RUNTIME_LORA_UPDATING has no effect here; use --runtime-lora-dir");

  Server server(arguments.model, options);
  const TerminationHandler on_termination([&] { server.drain(); });
  const ModelInfo& info = server.info();
  if (!info.device.starts_with("cuda")) parser.note_unused("gpu-memory-utilization", "on a CPU");
  log_loaded(info);
  const std::int64_t cache_tokens = server.cache_tokens();
  log::info("serving {}, with a context of {} tokens{}", first_few(server.models()), info.context,
            cache_tokens > 0 ? fmt::format(" and a KV cache of {} tokens", cache_tokens) : "");
  // Only the models that generate text have sampling defaults.
  const std::vector<std::string> defaults = server.describe_sampling_defaults();
  for (const std::string& line : defaults) log::info("{}", line);
  if (arguments.json) {
    print_json({{"url", server.url()},
                {"port", server.port()},
                {"models", server.models()},
                {"cache_tokens", cache_tokens},
                {"model", describe_as_json(info)}});
  } else if (defaults.empty()) {
    print(fmt::format("The API is at {}{}\n", server.url(),
                      info.labels.empty() ? "/v1/embeddings" : "/classify"));
  } else {
    print(fmt::format("The API is at {0}/v1, and a chat page at {0}/\n", server.url()));
  }
  server.run();
}

}  // namespace

Command serve_command() {
  return make_command(
      "serve", "Serve a model and its adapters over OpenAI's and Anthropic's APIs", serve_model,
      {"HuggingFaceTB/SmolLM2-1.7B-Instruct", "./my-adapter --port 8080",
       "HuggingFaceTB/SmolLM2-1.7B-Instruct --lora-modules sql=./sql support=./support"});
}

}  // namespace kbit::cli
