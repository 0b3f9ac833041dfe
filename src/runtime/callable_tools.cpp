#include "runtime/callable_tools.h"

#include <memory>

#include "engine/grammar/tool_types.h"

namespace kbit {

void expect_calls(std::span<const CallableTool> tools, const text::ToolSyntax& syntax,
                  text::OutputFormat& format) {
  format.syntax = &syntax;
  grammar::ToolTypeFinder finder;
  for (const CallableTool& tool : tools) {
    format.tools.push_back(tool.name);
    if (!tool.is_strict) format.non_strict_tools.push_back(tool.name);
    if (syntax.arguments.kind == text::ArgumentSyntax::Kind::bare && tool.parameters != nullptr)
      finder.add(tool.name, *tool.parameters);
  }
  format.tool_types = std::make_shared<const text::ToolTypes>(finder.take());
}

}  // namespace kbit
