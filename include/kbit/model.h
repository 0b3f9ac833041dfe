#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kbit/classification.h"
#include "kbit/embedding.h"
#include "kbit/error.h"
#include "kbit/placement.h"
#include "kbit/tokenizer.h"

namespace kbit {

/// Each field is the command-line option of the same name, and takes the same values.
struct LoadOptions : TokenizerOptions, PlacementOptions {
  /// "nf4", "fp4", "int8", "w4a16", "fp8" or "none". Empty means a quantized checkpoint's or an
  /// adapter's own, and otherwise "nf4".
  std::string quant;
  /// TRL's flag, which changes only defaults: true means NF4 without double quantization, and false
  /// means "none". It must agree with `quant` and `quantization_config` on whether to use 4 bits.
  std::optional<bool> load_in_4bit;
  /// Quantizes the scales of NF4 and FP4 too. It is on by default.
  std::optional<bool> double_quant;
  /// The 4-bit weights per scale: a power of two from 32 to 4096, by default 64. W4A16's default is
  /// the largest of 128, 64 and 32 that divides the widths.
  std::optional<int> quant_block_size;
  /// Searches each block's scale: the same format with less error, but not bitsandbytes' own codes.
  std::optional<bool> quant_search;
  /// The LLM.int8 outlier threshold, by default 6. 0 quantizes all activations.
  std::optional<float> int8_threshold;
  /// Modules to leave unquantized, besides the LM head. Whole parts of a path match, such as "mlp".
  std::vector<std::string> skip_modules;
  bool quantize_head = false;
  /// Quantizes tiny gate and router matrices too, as a `quantization_config` does.
  bool quantize_sensitive = false;
  /// Modules to leave unquantized, and to hold and compute in float32.
  std::vector<std::string> keep_in_fp32;
  /// A `BitsAndBytesConfig` as JSON, or a file that holds one. It must agree with the other fields.
  std::string quantization_config;
  /// The type that weights are cast to first: "auto", "float32", "bfloat16" or "float16".
  std::string dtype = "auto";
  /// The arithmetic of matmuls: "auto" (fastest), "float32", "bfloat16" or "float16".
  /// Empty means that of `quantization_config`, and otherwise "auto". int8 has its own arithmetic.
  std::string compute_dtype;
  /// "auto" (a GPU if there is one), "cpu", "cuda", "cuda:N" or "reference".
  std::string device = "auto";
  /// "auto", or "dummy" for random weights made from `config.json` alone.
  std::string load_format = "auto";
  /// 0 picks one thread for each core that the process may use.
  int threads = 0;
  /// The number of ranks that the model is sharded over. `threads` and `max_memory` are then per
  /// rank. See kbit/ranks.h.
  int tensor_parallel_size = 1;
  /// All ranks stop if one is silent for this many seconds.
  double distributed_timeout_seconds = 30;
  /// The memory budget in bytes. 0 means all that is available.
  std::uint64_t max_memory = 0;
  /// The context length in tokens, prompt and output together. 0 means the model's own.
  int max_model_len = 0;
  /// Max tokens in one forward pass. Longer prompts are prefilled in chunks. 0 means 512 on a CPU,
  /// and 2,048 on a GPU, which dequantizes the whole model for each chunk.
  int max_num_batched_tokens = 0;
  /// Max sequences in one forward pass.
  int max_num_seqs = 16;
  /// Uses n-gram speculative decoding (prompt lookup) while that saves time. It never changes the
  /// output. It is on by default on a CPU, and a GPU does not use it.
  std::optional<bool> speculative;
  /// A smaller model with the same tokenizer, which drafts tokens for speculative decoding.
  std::string draft_model;
  /// The branch, tag or commit of a draft model on the hub.
  std::string draft_revision;
  /// The most draft tokens for a sequence in one step. Each step chooses its own number.
  int num_speculative_tokens = 11;
  /// The type of the KV cache: "auto" (float16, or float32 with that compute type) or "int8", which
  /// needs a CPU.
  std::string kv_cache_dtype = "auto";
  /// The size of the KV cache. 0 leaves it to the memory plan.
  std::uint64_t kv_cache_memory_bytes = 0;
  /// On a GPU, the fraction of its free memory to use. The KV cache gets whatever the model leaves.
  std::optional<float> gpu_memory_utilization;
  /// On a CPU, keeps a part of the budget free for a server's requests. A Server always does.
  bool reserve_for_requests = false;
};

/// A field that is unset takes its value from the model's `generation_config.json`.
struct GenerateOptions {
  /// If the model sets no limit either, generation runs until EOS or until the context is full.
  std::optional<int> max_tokens;
  /// The minimum output length, before which neither EOS nor a stop string ends it.
  std::optional<int> min_tokens;
  /// 0 is greedy, the default unless the model or another of these fields asks for sampling.
  std::optional<float> temperature;
  std::optional<float> top_p;
  std::optional<int> top_k;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  /// If unset, each call gets a new random seed.
  std::optional<std::uint64_t> seed;
  /// The text ends before the first of these stop strings. Empty counts as unset.
  std::vector<std::string> stop;
  bool ignore_eos = false;
  /// Constrains the output to JSON: a JSON Schema, or OpenAI's `response_format`, as JSON text.
  std::string response_format;
  /// Constrains the output as vLLM's `structured_outputs` does: JSON text of an object with one of
  /// `choice` (a list of texts), `regex` and `json` (a JSON Schema).
  std::string structured_outputs;
  /// For a chat with tools: "auto" (or empty), "required", or the name of the tool to call.
  std::string tool_choice;
  /// Whether to fill `Generation::logprobs`, and with how many of the likeliest tokens at each
  /// step.
  bool logprobs = false;
  int top_logprobs = 0;
  /// The answers to each prompt of a batch, which follow one another in its results. The first is
  /// the one that `n = 1` gives.
  int n = 1;
};

struct Generation {
  struct ToolCall {
    std::string name;
    /// The text of a JSON object.
    std::string arguments;
  };
  /// The natural logarithm of a token's probability, before temperature, penalties and filters.
  struct Logprob {
    TokenId id = 0;
    /// The token's text, which may be a part of a UTF-8 character.
    std::string bytes;
    float logprob = 0;
    std::vector<Logprob> top_logprobs;
  };

  /// The whole output. A chat's reasoning stands between <think> tags, whatever the model's own
  /// markers are.
  std::string text;
  std::vector<TokenId> prompt_ids;
  /// Every generated token, the one that ended the text included.
  std::vector<TokenId> ids;
  /// "stop" or "length".
  std::string finish_reason;
  /// The time to the first token, and the time from there to the last.
  double prefill_seconds = 0;
  double decode_seconds = 0;
  /// The two parts of `text`, without the tags.
  std::string reasoning;
  std::string content;
  /// How many draft tokens speculative decoding verified, and how many of those were right.
  int draft_tokens = 0;
  int accepted_tokens = 0;
  /// The complete calls of a chat's tools. They also stay in `content`, as the model wrote them.
  std::vector<ToolCall> tool_calls;
  /// With `GenerateOptions::logprobs`, one for each of `ids`.
  std::vector<Logprob> logprobs;
};

/// Receives the text piece by piece as it is generated. Every piece is valid UTF-8.
using TextCallback = std::function<void(std::string_view piece)>;

struct EvalOptions {
  int context = 512;
  /// 0 scores all windows.
  int max_windows = 0;
  /// A safetensors file to write `input_ids` and `logits` to.
  std::string save_logits;
  bool overwrite = false;
  /// A model to compare with, which is loaded as it is stored and computed in float32.
  std::string against;
  /// The file that the text came from, if any, so that `save_logits` cannot replace it.
  std::string text_file;
};

/// How far a model's predictions are from those of `EvalOptions::against`.
struct Comparison {
  /// The other model's perplexity.
  double perplexity = 0;
  /// KL(other ‖ this) in nats, as a mean over the scored tokens.
  double kl = 0;
  /// The fraction of scored tokens for which both models rank the same token first.
  double top1_agreement = 0;
};

struct Evaluation {
  std::int64_t windows = 0;
  /// The number of tokens that were scored.
  std::int64_t tokens = 0;
  double loss = 0;
  double perplexity = 0;
  std::optional<Comparison> against;
};

struct BenchOptions {
  int prompt_tokens = 512;
  int max_tokens = 128;
  /// The batch size in sequences.
  int batch = 1;
  /// The tokens in each sequence's KV cache when timed decode starts.
  int depth = 0;
  int repetitions = 3;
  /// Runs each phase once more, to time its operations.
  bool profile = false;
};

struct OperationShare {
  std::string name;
  /// The operation's fraction of the whole time.
  double share = 0;
};

struct BenchResult {
  /// One entry for each repetition. Empty if that phase has no tokens.
  std::vector<double> prefill_tokens_per_second;
  std::vector<double> decode_tokens_per_second;
  /// The multiplications and additions per token in the layers' matmuls.
  double operations_per_token = 0;
  /// The bytes of weights that each decode step reads.
  double bytes_per_step = 0;
  /// The memory bandwidth that the same threads reach.
  double memory_bytes_per_second = 0;
  /// The peak int8 throughput of the same threads, in registers. It is 0 on a GPU.
  double dot_operations_per_second = 0;
  /// With `profile`, the operations of each phase, the slowest first.
  std::vector<OperationShare> prefill_profile;
  std::vector<OperationShare> decode_profile;
};

struct ModelInfo {
  std::string family;
  /// "nf4", "fp4", "int8", "w4a16", "fp8", "none", or the name of another checkpoint format.
  std::string quant;
  bool double_quant = false;
  /// The quantization method: "plain" (bitsandbytes' round-to-nearest), "search" or "calibrated".
  std::string encoder;
  std::string dtype;
  /// Where `dtype` came from, such as "the checkpoint's".
  std::string dtype_reason;
  std::string compute_dtype;
  std::string device;
  /// The instruction set, which is empty for a device that has no choice of one.
  std::string isa;
  /// The threads of each rank.
  int threads = 0;
  int tensor_parallel_size = 1;
  int data_parallel_size = 1;
  std::int64_t parameters = 0;
  /// Without an adapter, its name is empty and its parameters are 0.
  std::string adapter;
  std::int64_t adapter_parameters = 0;
  /// The resident weights of the largest rank, with any adapter and without the KV cache.
  std::uint64_t memory_bytes = 0;
  /// On a GPU: the placement, as the values of `gpu_layers` and `n_cpu_moe` that would give it, and
  /// the weights that it leaves in host memory. `memory_bytes` does not count those.
  int gpu_layers = 0;
  int n_cpu_moe = 0;
  std::uint64_t offloaded_bytes = 0;
  int context = 0;
  int vocab_size = 0;
  double load_seconds = 0;
  /// Whether the model was fine-tuned on plain text alone, and so expects prompts without a chat
  /// template.
  bool takes_plain_text = false;
  /// For a classifier or a reward model: the names of its outputs, and transformers'
  /// `problem_type`. Both are empty for a language model.
  std::vector<std::string> labels;
  std::string problem_type;
};

/// A language model, a classifier or an embedding model in memory. Calls from several threads are
/// serialized.
class Model {
 public:
  /// `model` is the hub id or the folder of a checkpoint, or of an adapter, which brings its base.
  static Model load(const std::string& model, const LoadOptions& options = {});

  Model(Model&& other) noexcept;
  Model& operator=(Model&& other) noexcept;
  ~Model();

  /// Returns the same base with another adapter, or with none if `adapter` is empty. The two share
  /// their weights and their KV cache, and their calls are serialized.
  Model with_adapter(const std::string& adapter);

  const ModelInfo& info() const;
  /// Throws if the model has no tokenizer, which happens only with dummy weights.
  const Tokenizer& tokenizer() const;

  /// Continues `prompt` as it is, without the chat template.
  Generation generate(std::string_view prompt, const GenerateOptions& options = {},
                      const TextCallback& on_text = {});
  /// Continues several prompts in one batch. Each gets the answer that it would get alone.
  std::vector<Generation> generate_batch(std::span<const std::string> prompts,
                                         const GenerateOptions& options = {});
  Generation chat(const Conversation& conversation, const GenerateOptions& options = {},
                  const TextCallback& on_text = {});
  std::vector<Generation> chat_batch(std::span<const Conversation> conversations,
                                     const GenerateOptions& options = {});

  /// Runs a classifier or a reward model on one batch. Each text gets the result that it would get
  /// alone. Unless it is `raw`, which by default is `ModelInfo::takes_plain_text`, a text is a
  /// user's message.
  std::vector<Classification> classify(std::span<const std::string> texts,
                                       std::optional<bool> raw = {});
  /// The chat template adds no generation prompt here, unless a conversation asks for one.
  std::vector<Classification> classify(std::span<const Conversation> conversations);
  /// Embeds texts in one batch. Each gets the embedding that it would get alone.
  std::vector<std::vector<float>> embed(std::span<const std::string> texts,
                                        const EmbedOptions& options = {});

  /// Returns the logits, as row-major [ids.size(), vocab_size].
  std::vector<float> logits(std::span<const TokenId> ids);
  /// Cuts `text` into consecutive windows and scores each token given those before it.
  Evaluation evaluate(std::string_view text, const EvalOptions& options = {});
  /// Times prefill and greedy decode on random tokens.
  BenchResult bench(const BenchOptions& options = {});

  /// The implementation, which is not part of the API.
  struct State;

 private:
  friend class EngineCall;
  explicit Model(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace kbit
