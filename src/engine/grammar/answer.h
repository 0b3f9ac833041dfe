#pragma once

#include <vector>

#include "base/json.h"
#include "engine/grammar/grammar.h"
#include "engine/grammar/output_constraint.h"
#include "text/output/output_format.h"
#include "text/tokenizer/tokenizer.h"

namespace kbit::grammar {

/// The constraints on a chat's answer: its reasoning, tool calls and structured output.
struct AnswerRules {
  text::OutputFormat format;
  /// For each of `format.tools`, the schema of its arguments, or null for any object.
  std::vector<const Json*> arguments;
  bool must_call = false;
  bool may_call_several = true;
  /// The constraint on an answer that calls no tool.
  OutputConstraint content;
};

/// Throws an Error if a schema cannot be enforced, or no answer satisfies it.
Grammar answer_grammar(const AnswerRules& rules, const text::Tokenizer& tokenizer,
                       Reservation memory);

}  // namespace kbit::grammar
