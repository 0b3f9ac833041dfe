#pragma once

#include <optional>
#include <string>

namespace kbit {

/// A field that is unset or empty takes its value from the model's sentence-transformers config.
struct EmbedOptions {
  /// "last" or "mean": how the tokens' hidden states become one vector. A model without such a
  /// config needs it.
  std::string pooling;
  /// The name of one of the model's prompts, such as "query", which is put before each text.
  std::string prompt_name;
  /// A text to put there instead. An empty one turns the model's default prompt off.
  std::optional<std::string> prompt;
  /// Keeps only so many leading dimensions, before normalizing. It suits Matryoshka models.
  std::optional<int> dimensions;
  /// Whether to scale each embedding to a length of 1. Without a config, it is on.
  std::optional<bool> normalize;
  /// The length in tokens that inputs are truncated to, or -1 for the context length. If it is
  /// unset, an input that is too long is an error.
  std::optional<int> truncate_prompt_tokens;
  /// The end that loses tokens: "right" or "left".
  std::string truncation_side;
  bool add_special_tokens = true;
};

}  // namespace kbit
