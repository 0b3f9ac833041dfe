#pragma once

#include <string_view>

namespace kbit::fuzz {

/// Parses `content` as a model's output in every tool call syntax, whole and in random chunks,
/// which must agree. If the grammar accepts it, each call must also fit its tool's schema. The
/// length of `place` chooses the reasoning syntax, the state after the prompt, and whether markers
/// are special.
void model_output(std::string_view place, std::string_view content);

}  // namespace kbit::fuzz
