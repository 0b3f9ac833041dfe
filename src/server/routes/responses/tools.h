// The tools of the Responses API. A chat template knows only functions, so every other kind of tool
// is presented as one, and its calls are translated back.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "server/routes/chat_request.h"

namespace kbit::server {

/// A tool as its client knows it.
struct ClientTool {
  enum class Kind { function, custom, tool_search };

  bool operator==(const ClientTool&) const = default;
  /// The name that the model calls it by: NAMESPACE__NAME if it has a namespace.
  std::string function_name() const;

  Kind kind = Kind::function;
  std::string name;
  std::optional<std::string> tool_namespace;
};

/// The tools by their function names.
using ClientTools = std::map<std::string, ClientTool>;

/// Reads which tool a call or a tool choice refers to.
ClientTool read_tool_reference(Fields& fields, ClientTool::Kind kind);

/// Adds tools to a ChatRequest. Hosted tools, which only OpenAI's servers can run, are left out.
class ToolReader {
 public:
  explicit ToolReader(ChatRequest& chat) : chat_(chat) {}

  /// Reads the request's `tools`, and returns them as they are in force, for the response to
  /// repeat.
  Json read_request_tools(Fields& body);
  /// Reads the `tools` of an input item, which replace those of the same name.
  void read_item_tools(Fields& item);
  /// Reads `tool_choice` and `parallel_tool_calls`, once all tools are known.
  void read_choice(Fields& body);

  /// The function names of the tools in the last list that was read.
  const std::vector<std::string>& last_names() const { return last_names_; }
  ClientTools take_tools() { return std::move(tools_); }

 private:
  Json read_list(Fields& parent, bool may_replace);
  Json read_namespace(Fields& group, bool may_replace);
  /// `preface` is put before the tool's description.
  Json read_tool(Fields& given, const std::optional<std::string>& tool_namespace,
                 const std::string& preface, bool may_replace);

  ChatRequest& chat_;
  ClientTools tools_;
  std::vector<std::string> last_names_;
};

}  // namespace kbit::server
