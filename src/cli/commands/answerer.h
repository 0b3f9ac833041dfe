#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "kbit/model.h"

namespace kbit::cli {

/// Sends prompts to a model, and keeps the chat history.
class Answerer {
 public:
  struct Style {
    /// Whether each prompt is continued as it is, without the chat template or a history.
    bool raw = false;
    std::optional<std::string> system;
    GenerateOptions generation;
  };

  Answerer(Model& model, Style style);

  /// A turn that fails is left out of the history. An interrupted one is kept as far as it got.
  Generation answer(std::string_view prompt, const TextCallback& on_text = {});
  /// Streams the answer to standard output, and logs its speed.
  void print_answer(std::string_view prompt);
  void forget();

  bool raw() const { return style_.raw; }

 private:
  Model& model_;
  Style style_;
  Conversation history_;
};

}  // namespace kbit::cli
