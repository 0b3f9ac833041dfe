#pragma once

#include <optional>
#include <string_view>

#include "engine/engine.h"
#include "kbit/model.h"
#include "text/output/output_parser.h"

namespace kbit {

/// Builds a Generation from one request's events. It splits the output into reasoning and content,
/// and writes its text with <think> tags. Tool calls are parsed, and also stay in the content.
class GenerationWriter {
 public:
  /// The request's tokenizer must outlive this object.
  GenerationWriter(const Request& request, const text::OutputFormat& format);

  /// Returns what `result.text` has grown by. `seconds` is the time since the request was made.
  std::string_view add(const Event& event, double seconds);

  Generation result;

 private:
  void add_calls(const Event& event);
  Generation::Logprob describe(TokenId id, float logprob) const;

  const text::Tokenizer* tokenizer_;
  text::OutputParser text_parser_;
  std::optional<text::OutputParser> call_parser_;
  bool is_in_tags_ = false;
};

}  // namespace kbit
