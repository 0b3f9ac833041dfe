// Calls whose JSON object has the arguments before the name, as in {"parameters": {}, "name": "f"}.
// Only the name tells such a call from text, so the parser holds the arguments back until then.
#pragma once

#include <cstddef>
#include <string_view>

#include "text/output/call_pattern.h"
#include "text/output/output_format.h"

namespace kbit::text {

/// With longer arguments, such a call stays text. They are scanned again for each token.
inline constexpr size_t kMaxHeldArgumentBytes = 16 << 10;

struct LateNamedCall {
  /// The match ends after the name, where the call's tail starts.
  PatternMatch match;
  std::string_view arguments;
};

/// Matches the start of `text` against a call of one of `format.non_strict_tools`.
LateNamedCall match_late_named_call(const OutputFormat& format, std::string_view text);

}  // namespace kbit::text
