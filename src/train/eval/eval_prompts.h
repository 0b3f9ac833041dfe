// Generates answers to the prompts of a data set, to compare them with its reference answers.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "engine/engine.h"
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
  };

  /// Takes the first answers of `data` that follow a prompt. `data` must outlive it.
  EvalPrompts(const train::Dataset& data, const train::ModelText& text,
              const std::string& eos_token, const DecoderSpec& spec, const Limits& limits);

  /// Returns the number of prompts in the data, including those beyond the limit.
  std::int64_t available() const { return available_; }
  /// Returns the last tokens of each prompt, as text.
  std::vector<std::string> prompts() const;
  std::vector<std::string> references() const;

  /// Returns the size of the KV cache that `answer` allocates.
  std::uint64_t bytes(const Backend& backend, const DecoderSpec& spec, Compute compute) const;
  /// Decodes greedily, with a prepared adapter or null for the base model.
  std::vector<std::string> answer(Backend& backend, Decoder& decoder, Compute compute,
                                  const std::shared_ptr<const Adapter>& adapter) const;

 private:
  int answer_tokens(const train::Answer& reference) const;
  std::string text_of(std::span<const TokenId> answer) const;

  std::shared_ptr<const text::Tokenizer> tokenizer_;
  std::vector<TokenId> end_ids_;
  Limits limits_;
  std::vector<train::Answer> references_;
  std::int64_t available_ = 0;
  EngineLimits engine_{};
};

}  // namespace kbit
