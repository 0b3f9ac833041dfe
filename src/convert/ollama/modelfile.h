// The file that `ollama create` takes.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backend/sampling.h"
#include "text/chat/chat_format.h"

namespace kbit::ollama {

struct Modelfile {
  /// Throws unless a Modelfile can name that file.
  static void check_name(const std::string& file);
  /// Renders the Modelfile, and logs a warning wherever Ollama will behave differently from kbit.
  std::string text() const;

  /// The names of the GGUF files beside the Modelfile. `adapter` may be empty.
  std::string model;
  std::string adapter;
  std::optional<text::ChatFormat> chat;
  /// The BOS token that Ollama will put before every prompt.
  std::string start_token;
  std::vector<std::string> stop;
  SamplingParams sampling;
  /// The context length, all of which the repetition penalty applies to.
  int context = 0;
  std::optional<int> max_tokens;
};

}  // namespace kbit::ollama
