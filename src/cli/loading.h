#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "cli/parser.h"
#include "cli/setting.h"
#include "kbit/model.h"

namespace kbit::cli {

/// The loading options that matter only where a chat is rendered.
inline constexpr std::array<std::string_view, 3> kChatOptions{
    "chat-template", "chat-template-kwargs", "allow-special-tokens"};
/// Those that size the engine, which training does without.
inline constexpr std::array<std::string_view, 5> kEngineOptions{
    "max-model-len", "max-num-batched-tokens", "max-num-seqs", "kv-cache-dtype", "speculative"};

/// PyTorch's name of a type, from any spelling that transformers or vLLM takes.
std::string read_dtype(Given given);

/// MODEL and the loading options, under kbit's names and those of TRL and vLLM.
class Loading {
 public:
  /// How far the command takes the model. Options for later steps have no effect.
  enum class Scope {
    tokenizer,
    /// Weights are converted, but never run.
    weights,
    /// As `model`, on paper. With no text to cut into windows, `--context` is `--max-model-len`.
    plan,
    model,
  };

  /// Adds the options to `parser`. The other members are for use after parsing.
  explicit Loading(Parser& parser, Scope scope = Scope::model, LoadOptions defaults = {});
  Loading(const Loading&) = delete;
  Loading& operator=(const Loading&) = delete;

  const std::string& name() const { return name_; }
  const TokenizerOptions& for_tokenizer() const { return options_; }
  LoadOptions options() const;
  /// Under a launcher, only the first rank returns. So it comes before any file or port is opened.
  void join_ranks(int data_parallel_size = 1) const;
  /// For work that ranks cannot divide. True, with a warning, in the later ranks of a launcher that
  /// started as many as -tp asks for. Any other process is an independent task.
  bool leaves_work_to_first_rank() const;
  /// Also logs one line about the model.
  Model load_model() const;
  static void log_loaded(const ModelInfo& info);

 private:
  Options weight_options();
  Options precision_options();
  Options machine_options();
  Options rank_options();
  Options limit_options(Scope scope);
  Options tokenizer_options();
  Options options_of_other_tools();
  void set_bits(int bits, const Given& given);
  std::string quant() const;

  std::string name_;
  LoadOptions options_;
  /// -tp, in a command that does not divide the model.
  int idle_tensor_parallel_size_ = 1;
  // Separate, because TRL's switches can deny one width without choosing another.
  Setting<bool> four_bits_;
  Setting<bool> eight_bits_;
  Setting<std::string> four_bit_type_;
  Setting<std::string> device_;
  /// vLLM's request for any of bitsandbytes' formats.
  std::optional<Given> any_format_;
  /// TRL's switch, which brings TRL's defaults.
  std::optional<bool> load_in_4bit_;
  /// Whether `--quant none` was given in so many words.
  bool unquantized_ = false;
};

}  // namespace kbit::cli
