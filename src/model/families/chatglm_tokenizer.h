#pragma once

#include "formats/repository.h"
#include "model/config.h"

namespace kbit {

/// 2 or 3 for ChatGLM2 and ChatGLM3, whose configs look alike, and 4 for GLM-4. `config` is
/// config.json, where the key `chatglm_version` overrides all other signs. Throws if there is none.
int chatglm_version(const Config& config, const Repository& repository);

}  // namespace kbit
