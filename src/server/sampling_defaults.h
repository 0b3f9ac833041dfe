// The sampling parameters of requests that give none, and `--override-generation-config`.
#pragma once

#include <string>

#include "model/generation_config.h"
#include "server/routes/fields.h"

namespace kbit::server {

/// Reads `temperature`, `top_p`, `top_k`, `min_p` and `repetition_penalty`.
GenerateOptions read_sampling(Fields& fields);
/// Parses the value of `--override-generation-config`, which may be empty.
GenerateOptions read_generation_overrides(const std::string& json);
/// Lists the defaults of `config`, each with its source if it has one.
std::string describe_defaults(const GenerationConfig& config, const GenerateOptions& overrides);

}  // namespace kbit::server
