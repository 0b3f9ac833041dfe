#pragma once

#include <string_view>
#include <vector>

#include "base/json.h"

namespace kbit::text {

/// How a model separates its reasoning from its answer. With tags, an output is
/// `[opener REASONING closer] ANSWER`. With channels, it is a list of messages: each starts with an
/// opener or a tool call, and all but the last end with `closer next_message`.
struct ReasoningSyntax {
  bool has_channels() const { return !next_message.empty(); }

  /// The names of vLLM's reasoning parsers for this syntax.
  std::vector<std::string_view> names;
  /// A template has this syntax if its source contains one of these.
  std::vector<std::string_view> signatures;
  std::string_view opener;
  std::string_view closer;
  std::string_view next_message;
  /// The openers of the message that holds the answer.
  std::vector<std::string_view> answer_openers;
  /// The opener of a remark to the user before a tool call, if it is not an answer's.
  std::string_view preamble_opener;
  /// The tokens that end an output, which a model's configs may fail to list.
  std::vector<std::string_view> stop_tokens;
  /// The values of `reasoning_effort` that the models know, if their templates print any value.
  std::vector<std::string_view> efforts;
  /// Rewrites a request in OpenAI's form into the form that the template expects.
  void (*adapt)(Json& request) = nullptr;
};

/// `<think>` and `</think>`, which most models and data sets use.
extern const ReasoningSyntax kThinkTags;

}  // namespace kbit::text
