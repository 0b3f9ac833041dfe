#pragma once

#include <span>
#include <string>

#include "base/json.h"
#include "text/output/output_format.h"

namespace kbit {

struct CallableTool {
  std::string name;
  /// The schema of the arguments, or null.
  const Json* parameters;
  bool is_strict;
};

/// Makes `format` parse calls of `tools` that are written in `syntax`.
void expect_calls(std::span<const CallableTool> tools, const text::ToolSyntax& syntax,
                  text::OutputFormat& format);

}  // namespace kbit
