// Helpers for the syntaxes that rewrite a conversation into the form that their templates expect.
#pragma once

#include <string>

#include "base/json.h"

namespace kbit::text {

/// Whether `object` has the member `key`, and that is a list with elements.
bool has_list(const Json& object, const char* key);
/// Returns the member `key` if it is a string, and otherwise an empty string.
std::string string_member(const Json& object, const char* key);
/// Removes the reasoning from `message`, under any of its names, and returns it.
std::string take_reasoning(Json& message);
/// Any role but the three that every chat has counts as that of a result.
bool is_result_message(const Json& message);
/// Appends `more` as a paragraph. Either content is a string or a list of parts.
void append_paragraph(Json& content, const Json& more);

/// Returns an answer without content that is trained if `message` is.
Json further_answer(const Json& message);
/// Moves the calls of each answer that also has content into an answer of their own. The members of
/// `unfinished` are added to the answer that keeps the content.
void separate_calls_from_content(Json& messages, const Json& unfinished);
/// Gives each of several parallel calls a message of its own, which its result follows.
void pair_calls_with_results(Json& messages);
/// Returns the arguments for a call whose own are `text`, which is no JSON object. Templates need
/// an object, and the model needs to see what went wrong.
Json invalid_arguments(std::string text);
/// Gives each tool an empty description and parameters, if it lacks them.
void complete_tools(Json& request);

}  // namespace kbit::text
