// Generates answers to the prompts of a data set, to compare them with its reference answers.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "kbit/reward.h"
#include "train/data/dataset.h"

namespace kbit {

class EvalPrompts {
 public:
  struct Limits {
    int max_prompts;
    /// The max tokens of each answer. 0 allows twice the length of the reference answer, plus 16.
    int answer_tokens;
    /// The batch size for generation.
    int batch;
    /// A lower bound on the limit that follows from the reference answer.
    int min_answer_tokens = 0;
    /// Whether only the last answer of each example is generated.
    bool only_last = false;
  };

  struct Completion {
    /// These include the stop token.
    std::vector<TokenId> ids;
    Finish finish = Finish::none;
  };

  /// Takes the first answers of `data` that follow a prompt, but none that the data rejects. `data`
  /// must outlive it.
  EvalPrompts(const train::Dataset& data, const train::ModelText& text,
              const std::string& eos_token, const DecoderSpec& spec, const Limits& limits);

  size_t size() const { return items_.size(); }
  /// Returns the number of prompts in the data, including those beyond the limit.
  std::int64_t available() const { return available_; }
  const train::Dataset& data() const { return *data_; }
  const std::vector<TokenId>& end_ids() const { return end_ids_; }
  /// Returns the index in the data of the example that a prompt is from.
  size_t example_of(size_t index) const { return items_[index].example; }
  /// Returns the last tokens of each prompt, as text.
  std::vector<std::string> prompts() const;
  /// Returns nothing for a row that has only a prompt, and no column with an answer.
  std::optional<std::string> reference(size_t index) const;
  /// Returns each reference, or an empty text in its place.
  std::vector<std::string> references() const;

  /// Returns the size of the KV cache that `generate` allocates.
  std::uint64_t bytes(const Backend& backend, const DecoderSpec& spec, Compute compute) const;
  /// Decodes greedily, with a prepared adapter or null for the base model.
  std::vector<Completion> generate(Backend& backend, Decoder& decoder, Compute compute,
                                   const std::shared_ptr<const Adapter>& adapter) const;
  /// Works like `generate`, and returns the texts.
  std::vector<std::string> answer(Backend& backend, Decoder& decoder, Compute compute,
                                  const std::shared_ptr<const Adapter>& adapter) const;

  /// Detokenizes an answer without its stop token, but with any other special tokens.
  std::string text_of(std::span<const TokenId> answer) const;
  /// Describes a prompt and its completion for reward functions.
  RewardInput reward_input(size_t index, const Completion& completion) const;

 private:
  struct Item : train::Answer {
    size_t example;
    /// Whether it is its example's last answer, which is the one that Dataset::prompts describes.
    bool is_last;
  };

  int answer_tokens(const train::Answer& item) const;
  std::span<const TokenId> without_stop_token(std::span<const TokenId> answer) const;

  const train::Dataset* data_;
  std::shared_ptr<const text::Tokenizer> tokenizer_;
  std::vector<TokenId> end_ids_;
  Limits limits_;
  std::vector<Item> items_;
  std::int64_t available_ = 0;
  EngineLimits engine_{};
};

}  // namespace kbit
