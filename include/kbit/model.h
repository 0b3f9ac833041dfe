#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kbit/error.h"
#include "kbit/tokenizer.h"

namespace kbit {

/// Each field is the command-line option of the same name, and takes the same values.
struct LoadOptions : TokenizerOptions {
  /// "nf4", "fp4", "int8" or "none". Empty means a quantized checkpoint's or an adapter's own, and
  /// otherwise "nf4".
  std::string quant;
  /// TRL's switch, which changes only defaults: true to NF4 without double quantization, false to
  /// "none". It must agree with `quant` and `quantization_config` on whether there are 4 bits.
  std::optional<bool> load_in_4bit;
  /// Quantizes the scales too. On by default for 4 bits.
  std::optional<bool> double_quant;
  /// Weights that share a scale in 4 bits: a power of two from 32 to 4096, by default 64.
  std::optional<int> quant_block_size;
  /// Searches each block's scale: the same format with less error, but not bitsandbytes' own codes.
  std::optional<bool> quant_search;
  /// In int8, activations of this magnitude or more are not rounded. 6 by default; 0 rounds all.
  std::optional<float> int8_threshold;
  /// Left unquantized, besides the head. Whole parts of a module's path match, such as "mlp".
  std::vector<std::string> skip_modules;
  bool quantize_head = false;
  /// Left unquantized, and held and computed in float32.
  std::vector<std::string> keep_in_fp32;
  /// A `BitsAndBytesConfig` as JSON, or a file that holds one. It must agree with the other fields.
  std::string quantization_config;
  /// What weights are cast to first: "auto", "float32", "bfloat16" or "float16".
  std::string dtype = "auto";
  /// Arithmetic of the matrix products: "auto" (fastest), "float32", "bfloat16" or "float16".
  /// Empty means that of `quantization_config`, and otherwise "auto". int8 has its own arithmetic.
  std::string compute_dtype;
  /// "auto" (a GPU if there is one), "cpu", "cuda", "cuda:N" or "reference".
  std::string device = "auto";
  /// "auto", or "dummy" for random weights made from `config.json` alone.
  std::string load_format = "auto";
  /// 0 picks one thread for each core that the process may use.
  int threads = 0;
  /// The number of processes that divide the model's matrices. `threads` and `max_memory` are then
  /// for each of them. See kbit/ranks.h.
  int tensor_parallel_size = 1;
  /// All ranks stop if one is silent for so long.
  double distributed_timeout_seconds = 30;
  /// In bytes. 0 means whatever is available.
  std::uint64_t max_memory = 0;
  /// The context in tokens, prompt and answer together. 0 means the model's own.
  int max_model_len = 0;
  /// The most tokens in one forward pass. Longer prompts are read in chunks.
  int max_num_batched_tokens = 512;
  /// The most sequences in one forward pass.
  int max_num_seqs = 16;
  /// Checks guesses from earlier text beside each token, where that saves time. It changes no
  /// answer. On by default on a CPU; a GPU does not guess.
  std::optional<bool> speculative;
  /// "auto" (float16, or float32 with that compute type) or "int8", which only CPUs have.
  std::string kv_cache_dtype = "auto";
  /// The size of the cache. 0 leaves it to the memory plan.
  std::uint64_t kv_cache_memory_bytes = 0;
  /// On a GPU, the share of its free memory to use. The cache gets whatever the model leaves.
  std::optional<float> gpu_memory_utilization;
  /// On a CPU, keeps a part of the budget free for a server's requests. A Server always does.
  bool reserve_for_requests = false;
};

/// A field that is unset takes its value from the model's `generation_config.json`.
struct GenerateOptions {
  /// If the model sets none either, until it stops or the context is full.
  std::optional<int> max_tokens;
  /// 0 is greedy, the default unless the model or another of these fields asks for sampling.
  std::optional<float> temperature;
  std::optional<float> top_p;
  std::optional<int> top_k;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  /// Unset means a fresh one each time.
  std::optional<std::uint64_t> seed;
  /// The text ends before the first of these to appear. Empty counts as unset.
  std::vector<std::string> stop;
  bool ignore_eos = false;
};

struct Generation {
  std::string text;
  std::vector<TokenId> prompt_ids;
  /// Every generated token, the one that ended the text included.
  std::vector<TokenId> ids;
  /// "stop" or "length".
  std::string finish_reason;
  /// Until the first token, and from there to the last.
  double prefill_seconds = 0;
  double decode_seconds = 0;
};

/// Receives the text piece by piece as it is generated. Every piece is valid UTF-8.
using TextCallback = std::function<void(std::string_view piece)>;

struct EvalOptions {
  int context = 512;
  /// 0 means all of them.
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
  /// The other model's own.
  double perplexity = 0;
  /// KL(other ‖ this) in nats, as a mean over the scored tokens.
  double kl = 0;
  /// The share of them for which both rank the same token first.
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
  /// The number of sequences that run together.
  int batch = 1;
  /// Tokens in the cache of each sequence when timed decoding starts.
  int depth = 0;
  int repetitions = 3;
  /// Runs each phase once more, to time its operations.
  bool profile = false;
};

struct OperationShare {
  std::string name;
  /// Of the whole time.
  double share = 0;
};

struct BenchResult {
  /// One entry for each repetition. Empty if that phase has no tokens.
  std::vector<double> prefill_tokens_per_second;
  std::vector<double> decode_tokens_per_second;
  /// Multiplications and additions that the layers' matrices cost for each token.
  double operations_per_token = 0;
  /// Bytes of weights that each decoding step reads.
  double bytes_per_step = 0;
  /// How fast the same threads read main memory.
  double memory_bytes_per_second = 0;
  /// How fast they multiply and add bytes in registers. 0 on a GPU.
  double dot_operations_per_second = 0;
  /// With `profile`: the largest first.
  std::vector<OperationShare> prefill_profile;
  std::vector<OperationShare> decode_profile;
};

struct ModelInfo {
  std::string family;
  /// "nf4", "fp4", "int8" or "none".
  std::string quant;
  bool double_quant = false;
  /// What chose the codes: "plain" (as bitsandbytes does), "search" or "calibrated".
  std::string encoder;
  std::string dtype;
  /// Where that came from, such as "the checkpoint's".
  std::string dtype_reason;
  std::string compute_dtype;
  std::string device;
  /// Empty for a device that has no choice of instruction set.
  std::string isa;
  /// Of each rank.
  int threads = 0;
  int tensor_parallel_size = 1;
  int data_parallel_size = 1;
  std::int64_t parameters = 0;
  /// Empty and 0 without an adapter.
  std::string adapter;
  std::int64_t adapter_parameters = 0;
  /// Resident weights, an adapter's included, without the cache. Of the rank that has most.
  std::uint64_t memory_bytes = 0;
  int context = 0;
  int vocab_size = 0;
  double load_seconds = 0;
  /// Whether it was fine-tuned on plain text alone, and so expects prompts without a chat template.
  bool takes_plain_text = false;
};

/// A language model in memory. Calls from several threads take turns.
class Model {
 public:
  /// `model` is the hub id or the folder of a checkpoint, or of an adapter, which brings its base.
  static Model load(const std::string& model, const LoadOptions& options = {});

  Model(Model&& other) noexcept;
  Model& operator=(Model&& other) noexcept;
  ~Model();

  /// The same base with another adapter, or with none if `adapter` is empty. The two share their
  /// weights and their cache, and take turns.
  Model with_adapter(const std::string& adapter);

  const ModelInfo& info() const;
  /// Throws if there is none, which only a model with dummy weights may lack.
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

  /// Row-major [ids.size(), vocab_size].
  std::vector<float> logits(std::span<const TokenId> ids);
  /// Cuts `text` into consecutive windows and scores each token given those before it.
  Evaluation evaluate(std::string_view text, const EvalOptions& options = {});
  /// Times prefill and greedy decoding on random tokens.
  BenchResult bench(const BenchOptions& options = {});

  /// The implementation, which is no part of the API.
  struct State;

 private:
  friend class EngineCall;
  explicit Model(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace kbit
