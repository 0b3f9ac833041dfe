// What `kbit run` does with a classifier or a reward model.
#pragma once

#include <string>

#include "kbit/model.h"
#include "options/commands.h"

namespace kbit::cli {

/// Classifies `text`, and prints the result. Unless it is `raw`, the text is a user's message.
void print_classification(Model& model, const options::RunArguments& arguments,
                          const std::string& text, bool raw);

}  // namespace kbit::cli
