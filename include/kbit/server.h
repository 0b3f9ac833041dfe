// A model and its adapters behind OpenAI's and Anthropic's HTTP APIs.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "kbit/model.h"

namespace kbit {

struct LoraModule {
  /// The name that requests give as their `model`.
  std::string name;
  /// A folder or a hub id.
  std::string path;
};

/// Each field is the option of `kbit serve` of the same name.
struct ServeOptions : LoadOptions {
  ServeOptions() {
    max_num_seqs = 64;
    gpu_memory_utilization = 0.9F;
  }

  std::string host = "127.0.0.1";
  /// 0 picks a free port.
  int port = 8000;
  /// Each request must present one of these API keys, if there are any.
  std::vector<std::string> api_key;
  /// The CORS origins whose pages may call the server, such as "https://example.com". "*" is all.
  std::vector<std::string> allowed_origins;
  /// The model's names in requests. Empty means the name that it was loaded by.
  std::vector<std::string> served_model_name;

  std::vector<LoraModule> lora_modules;
  /// Max adapters in one batch. 0 is no limit.
  int max_loras = 0;
  /// If set, requests may load adapters from within this folder, and unload any.
  std::string runtime_lora_dir;

  bool enable_prefix_caching = true;
  /// Whether a model may decide for itself to call a tool.
  bool enable_auto_tool_choice = true;
  /// "auto" (what the chat template implies), or a name of vLLM's such as "hermes" or "gemma4".
  std::string tool_call_parser = "auto";
  /// "auto", "none", or a name of vLLM's such as "qwen3" or "openai_gptoss".
  std::string reasoning_parser = "auto";

  /// A JSON object with keys of `generation_config.json`, which replace every served model's. Its
  /// `max_new_tokens` also limits the requests that ask for more.
  std::string override_generation_config;
  /// "last" or "mean", for embeddings. Empty follows the model's sentence-transformers config.
  std::string pooling;

  /// Max sequences in the waiting queue, beyond `max_num_seqs`. More are answered with status 429.
  int max_queued_seqs = 512;
  std::uint64_t max_body_size = 16 << 20;
  /// Seconds that a client may take to send a request, or to read any of its answer.
  double idle_timeout = 60;
  /// Seconds that `drain` gives running requests to finish.
  double shutdown_timeout = 30;
};

class Server {
 public:
  /// Binds the port, and then loads the model. Connections wait until `run` is called.
  Server(const std::string& model, const ServeOptions& options);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  /// Describes the base model. Its `memory_bytes` includes all adapters.
  const ModelInfo& info() const;
  /// The names that requests can give. The first serves those that give none.
  std::vector<std::string> models() const;
  /// Describes the sampling defaults and their sources, in a line for each set of models.
  std::vector<std::string> describe_sampling_defaults() const;
  /// The number of tokens that the KV cache holds, over all requests.
  std::int64_t cache_tokens() const;
  int port() const;
  /// Returns the address, such as "http://127.0.0.1:8000".
  std::string url() const;

  /// Serves until `drain` has taken effect. Throws Interrupted after `request_interrupt()`.
  void run();
  /// Refuses new requests, and lets `run` return once the others have ended. Safe to call from a
  /// signal handler.
  void drain();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace kbit
