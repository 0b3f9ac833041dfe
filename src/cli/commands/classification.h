// What `kbit run` does with a classifier or a reward model.
#pragma once

#include <string>

#include "base/json.h"
#include "kbit/model.h"
#include "options/commands.h"

namespace kbit::cli {

/// Returns the label and the probabilities, or a reward model's score, and in any case the logits.
Json describe_as_json(const Classification& result, const ModelInfo& model);

/// Classifies `text`, and prints the result. Unless it is `raw`, the text is a user's message.
void print_classification(Model& model, const options::RunArguments& arguments,
                          const std::string& text, bool raw);

}  // namespace kbit::cli
