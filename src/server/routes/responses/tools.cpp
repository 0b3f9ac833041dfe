#include "server/routes/responses/tools.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <string_view>

#include "base/log.h"
#include "server/routes/openai_chat.h"
#include "server/routes/responses/custom_input.h"

namespace kbit::server {
namespace {

bool is_hosted_tool(Fields& tool) {
  constexpr auto kHosted = std::to_array<std::string_view>(
      {"code_interpreter", "file_search", "image_generation", "mcp", "programmatic_tool_calling"});
  const std::string type = tool.required_text("type");
  if (type == "tool_search") return tool.text("execution") != "client";
  // The types of web search have several dated variants.
  return type.starts_with("web_search") || std::ranges::count(kHosted, type) > 0;
}

ClientTool::Kind client_tool_kind(Fields& tool, std::string_view expected) {
  const std::string type = tool.required_text("type");
  if (type == "function") return ClientTool::Kind::function;
  if (type == "custom") return ClientTool::Kind::custom;
  if (type == "tool_search") return ClientTool::Kind::tool_search;
  throw tool.invalid("type", expected);
}

/// A regex grammar matches the whole input, whereas a schema's pattern may match any part of it.
std::string anchored_pattern(std::string_view regex) {
  if (regex.starts_with('^')) regex.remove_prefix(1);
  if (regex.ends_with('$')) {
    const std::string_view rest = regex.substr(0, regex.size() - 1);
    const size_t backslashes = rest.size() - (rest.find_last_not_of('\\') + 1);
    if (backslashes % 2 == 0) regex = rest;
  }
  return fmt::format("^(?:{})$", regex);
}

/// Presents a custom tool as a function of one string. `in_force` is the tool's copy in the
/// response, which loses a grammar that is not enforced.
ChatTool read_custom_tool(Fields& tool, Json& in_force) {
  Json input{{"type", "string"}, {"description", "The tool's input, as free-form text."}};
  if (std::optional<Fields> format = tool.section("format")) {
    const std::string type = format->required_text("type");
    if (type != "text" && type != "grammar") throw format->invalid("type", "text or grammar");
    if (type == "grammar") {
      const std::string syntax = format->required_text("syntax");
      const std::string definition = format->required_text("definition");
      if (syntax == "regex") {
        input["pattern"] = anchored_pattern(definition);
      } else if (syntax == "lark") {
        input["description"] = "The tool's input, as text in this Lark grammar:\n" + definition;
        in_force["format"] = {{"type", "text"}};
        static std::atomic_flag has_warned;
        if (!has_warned.test_and_set())
          log::warning("a custom tool has a Lark grammar, which the model sees but may not follow");
      } else {
        throw format->invalid("syntax", "lark or regex");
      }
    }
    format->finish();
  }
  ChatTool function{
      .function = {{"name", ""}, {"description", tool.text("description").value_or("")}},
      .is_strict = true};
  Json& parameters = function.function["parameters"];
  parameters["type"] = "object";
  parameters["properties"][kCustomInputKey] = std::move(input);
  parameters["required"].push_back(kCustomInputKey);
  return function;
}

ChatTool read_search_tool(Fields& tool) {
  ChatTool function{
      .function = {{"name", ""}, {"description", tool.text("description").value_or("")}}};
  if (const Json* parameters = tool.object("parameters"))
    function.function["parameters"] = *parameters;
  return function;
}

}  // namespace

std::string ClientTool::function_name() const {
  // A tool without a namespace is in the one named "functions".
  const std::string prefix = tool_namespace.value_or("");
  if (prefix.empty() || prefix == "functions") return name;
  return prefix + (prefix.ends_with("__") ? "" : "__") + name;
}

ClientTool read_tool_reference(Fields& fields, ClientTool::Kind kind) {
  if (kind == ClientTool::Kind::tool_search) return {kind, "tool_search"};
  return {kind, fields.required_text("name"), fields.text("namespace")};
}

Json ToolReader::read_request_tools(Fields& body) {
  return read_list(body, false);
}

void ToolReader::read_item_tools(Fields& item) {
  read_list(item, true);
}

Json ToolReader::read_list(Fields& parent, bool may_replace) {
  last_names_.clear();
  Json in_force = Json::array();
  for (Fields& tool : parent.sections("tools")) {
    if (is_hosted_tool(tool)) {
      static std::atomic_flag has_warned;
      if (!has_warned.test_and_set())
        log::warning("a request lists a hosted tool, such as web_search, which is left out");
    } else if (tool.text("type") == "namespace") {
      in_force.push_back(read_namespace(tool, may_replace));
    } else {
      in_force.push_back(read_tool(tool, {}, "", may_replace));
    }
  }
  return in_force;
}

Json ToolReader::read_namespace(Fields& group, bool may_replace) {
  const std::string name = group.required_text("name");
  // Only the first tool repeats the namespace's description, which may be long.
  std::string preface = group.text("description").value_or("");
  if (!preface.empty()) preface = fmt::format("About the {} tools: {}\n\n", name, preface);
  Json in_force = group.json();
  in_force["tools"] = Json::array();
  for (Fields& tool : group.sections("tools"))
    in_force["tools"].push_back(read_tool(tool, name, std::exchange(preface, {}), may_replace));
  return in_force;
}

Json ToolReader::read_tool(Fields& given, const std::optional<std::string>& tool_namespace,
                           const std::string& preface, bool may_replace) {
  using enum ClientTool::Kind;
  ClientTool tool = read_tool_reference(
      given,
      client_tool_kind(given, tool_namespace ? "function or custom"
                                             : "function, custom, namespace or tool_search"));
  if (tool.kind != tool_search) tool.tool_namespace = tool_namespace;
  Json in_force = given.json();
  ChatTool shown = tool.kind == function ? read_function(given)
                   : tool.kind == custom ? read_custom_tool(given, in_force)
                                         : read_search_tool(given);
  const std::string name = last_names_.emplace_back(tool.function_name());
  shown.function["name"] = shown.name = name;
  // A deferred tool is listed from the start.
  shown.function.erase("defer_loading");
  if (!preface.empty())
    shown.function["description"] = preface + given.text("description").value_or("");

  if (const auto known = tools_.find(name);
      may_replace && known != tools_.end() && known->second == tool) {
    *std::ranges::find(chat_.tools, name, &ChatTool::name) = std::move(shown);
    return in_force;
  }
  try {
    chat_.add_tool(std::move(shown), given);
  } catch (const ApiError& failure) {
    if (name == tool.name) throw;
    throw ApiError(error("{}; with its namespace, the tool is named {:.200}", failure.what(), name),
                   failure.param);
  }
  tools_.emplace(name, std::move(tool));
  return in_force;
}

void ToolReader::read_choice(Fields& body) {
  read_tool_choice(body, chat_, [&](Fields& choice) {
    // Among allowed tools, a hosted one is left out. A choice of only such tools is refused.
    const bool is_listed = &choice.json() != body.any("tool_choice");
    if (is_listed && is_hosted_tool(choice) && choice.text("type") != "tool_search") return;
    const ClientTool wanted = read_tool_reference(
        choice, client_tool_kind(choice, "function or custom, since hosted tools are left out,"));
    // A name alone may also mean a tool in a namespace.
    std::string name = wanted.function_name();
    const auto has_name = [&](const auto& entry) { return entry.second.name == wanted.name; };
    if (!wanted.tool_namespace && !tools_.contains(name) &&
        std::ranges::count_if(tools_, has_name) == 1) {
      name = std::ranges::find_if(tools_, has_name)->first;
    }
    chat_.allow_tool(name, choice);
  });
}

}  // namespace kbit::server
