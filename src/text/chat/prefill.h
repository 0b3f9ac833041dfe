// `continue_final_message`: a prompt that ends inside its last message, whose text is the prefill.
// As in transformers, a mark is appended to that text, and the rendered prompt is cut at the mark.
#pragma once

#include <optional>
#include <string>

#include "base/json.h"
#include "kbit/error.h"
#include "text/jinja/template.h"

namespace kbit::text {

/// Returns the text that the answer to a valid `conversation` continues, if it has a prefill.
std::optional<std::string> find_prefill(const Json& conversation);
/// A grammar describes an answer from its start, so it cannot be combined with a prefill.
Error constrained_prefill_error();

/// Marks the end of the last message, and returns its text. Throws if it cannot be continued.
std::string mark_prefill(Json& messages);
/// Removes the mark and all that follows it. Throws if the template has not kept `prefill`.
void cut_after_prefill(jinja::Rendered& rendered, const std::string& prefill);

}  // namespace kbit::text
