#pragma once

#include "base/json.h"
#include "kbit/model.h"

namespace kbit {

/// Returns the label and the probabilities, or a reward model's score, and in any case the logits.
Json describe_as_json(const Classification& result, const ModelInfo& model);

}  // namespace kbit
