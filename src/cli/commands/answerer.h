#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "kbit/model.h"

namespace kbit::cli {

/// Puts prompts to a model, remembering the exchanges so far.
class Answerer {
 public:
  struct Style {
    /// Continue each prompt as it is, without the chat template or any memory.
    bool raw = false;
    std::optional<std::string> system;
    GenerateOptions generation;
  };

  Answerer(Model& model, Style style);

  /// An exchange that fails is forgotten. One that is interrupted is kept as far as it got.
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
