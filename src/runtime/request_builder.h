// Turns texts and chats into the engine's requests, under one call's GenerateOptions.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json.hpp>

#include "engine/grammar/answer.h"
#include "runtime/callable_tools.h"
#include "runtime/model_state.h"
#include "text/output/output_syntax.h"
#include "text/output/tool_chat.h"

namespace kbit {

/// A request, and what its output may contain.
struct PreparedRequest {
  Request request;
  text::OutputFormat format;
};

class RequestBuilder {
 public:
  /// Throws if the options are invalid, such as a schema that cannot be enforced.
  RequestBuilder(Model::State& model, const GenerateOptions& options);

  /// What all requests have in common.
  const Request& settings() const { return settings_; }
  /// Continues `prompt` as it is.
  PreparedRequest for_text(std::string_view prompt);
  /// `conversation` is an object as `Conversation::from_json` describes it.
  PreparedRequest for_chat(Json conversation);

 private:
  struct ChatSyntax {
    const text::ReasoningSyntax* reasoning;
    std::vector<TokenId> stop_ids;
  };

  bool must_call() const { return !tool_choice_.empty() && tool_choice_ != "auto"; }
  /// Returns the tools of a conversation that `tool_choice` allows. They point into `listed`.
  std::vector<CallableTool> callable_tools(const Json& listed, bool knows_syntax);
  /// Adds the markers to show and any grammar. `tools_key` identifies `tools`.
  PreparedRequest complete(std::vector<TokenId> ids, text::OutputFormat format,
                           const std::vector<CallableTool>& tools, const std::string& tools_key);

  Model::State& model_;
  Request settings_;
  bool ignores_eos_;
  std::string tool_choice_;
  grammar::OutputConstraint constraint_;
  std::optional<ChatSyntax> chat_;
  std::optional<text::ToolChat> tool_chat_;
  bool has_warned_ = false;
  /// The last grammar, which the next request usually needs too, and what it was made for.
  std::shared_ptr<const grammar::Grammar> grammar_;
  std::string grammar_key_;
};

}  // namespace kbit
