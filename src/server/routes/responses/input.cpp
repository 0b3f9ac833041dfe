#include "server/routes/responses/input.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include <fmt/format.h>

#include "base/json_numbers.h"
#include "server/response_store.h"
#include "server/routes/messages.h"
#include "server/routes/openai_chat.h"
#include "server/routes/responses/custom_input.h"

namespace kbit::server {
namespace {

/// Whether an item records the work of another server's hosted tool. Such tools are left out.
bool is_hosted_item(Fields& item, const std::string& type) {
  constexpr auto kHosted = std::to_array<std::string_view>(
      {"code_interpreter_call", "file_search_call", "image_generation_call", "web_search_call"});
  if (type == "tool_search_call") return item.text("execution") == "server";
  return type.starts_with("mcp_") || std::ranges::count(kHosted, type) > 0;
}

/// The text of a reasoning item, or else its summary. Another server's `encrypted_content` cannot
/// be read.
std::string reasoning_of(Fields& item) {
  const std::string text = read_content(item, "content").value_or("");
  std::vector<std::string> summaries;
  for (Fields& part : item.sections("summary")) summaries.push_back(part.required_text("text"));
  return text.empty() ? fmt::format("{}", fmt::join(summaries, "\n\n")) : text;
}

/// Turns items into messages. The items of one assistant turn (reasoning, text and tool calls)
/// become one message.
class ItemReader {
 public:
  ItemReader(Json& messages, ToolReader& tools, Reservation& memory)
      : messages_(messages), tools_(tools), memory_(memory) {}

  Json& add(std::string_view role, const std::string& content) {
    messages_.push_back(Json::object());
    messages_.back()["role"] = role;
    messages_.back()["content"] = content;
    return messages_.back();
  }

  void read(Fields& item) {
    const std::string type = item.text("type").value_or("message");
    if (type == "message") {
      const Json message = read_message(item, memory_);
      const auto& content = message["content"].get_ref<const std::string&>();
      if (message["role"] == "assistant") return add_to_answer("content", content);
      add(message["role"].get<std::string>(), content);
    } else if (type == "reasoning") {
      const std::string text = reasoning_of(item);
      if (!text.empty()) add_to_answer("reasoning_content", text);
    } else if (is_hosted_item(item, type)) {
      return;
    } else if (type == "function_call") {
      add_call(item, ClientTool::Kind::function);
    } else if (type == "custom_tool_call") {
      add_call(item, ClientTool::Kind::custom);
    } else if (type == "tool_search_call") {
      add_call(item, ClientTool::Kind::tool_search);
    } else if (type == "function_call_output" || type == "custom_tool_call_output") {
      const std::optional<std::string> output = read_content(item, "output");
      if (!output) throw item.invalid("output", "a string");
      add_result(item, *output);
    } else if (type == "tool_search_output") {
      tools_.read_item_tools(item);
      if (item.text("execution") != "server")
        add_result(item, dump_json({{"available_tools", tools_.last_names()}}));
    } else if (type == "additional_tools") {
      tools_.read_item_tools(item);
    } else if (type == "agent_message") {
      add("user", read_content(item, "content").value_or(""));
    } else {
      throw item.invalid("type",
                         "message, reasoning, item_reference, additional_tools, or the call or "
                         "output of a function, custom tool or tool search");
    }
  }

 private:
  static bool has_text(const Json& message) {
    return !message["content"].get_ref<const std::string&>().empty();
  }
  bool has_open_answer() { return !messages_.empty() && messages_.back()["role"] == "assistant"; }

  /// An answer's text ends its turn, unless the turn has calls, which their results must follow.
  void add_to_answer(const char* key, const std::string& text) {
    const bool continues = has_open_answer() &&
                           (messages_.back().contains("tool_calls") || !has_text(messages_.back()));
    Json& answer = continues ? messages_.back() : add("assistant", "");
    auto& whole = answer.emplace(key, "").first->get_ref<std::string&>();
    if (!whole.empty() && !text.empty()) whole += "\n\n";
    whole += text;
  }

  void add_call(Fields& item, ClientTool::Kind kind) {
    Json function{{"name", read_tool_reference(item, kind).function_name()}};
    if (kind == ClientTool::Kind::custom) {
      function["arguments"][kCustomInputKey] = item.required_text("input");
    } else if (const Json* arguments = item.any("arguments")) {
      function["arguments"] = *arguments;
    }
    Fields fields(function, item.path());
    Json call = read_call(fields, item.required_text("call_id"), memory_);
    (has_open_answer() ? messages_.back() : add("assistant", ""))["tool_calls"].push_back(
        std::move(call));
  }

  void add_result(Fields& item, const std::string& output) {
    Json& result = add("tool", output);
    if (const auto id = item.text("call_id")) result["tool_call_id"] = *id;
  }

  Json& messages_;
  ToolReader& tools_;
  Reservation& memory_;
};

/// Passes the items of `previous_response_id` and of `input` to `reader`, and their texts to
/// `kept`.
void read_items(RouteContext& context, ItemReader& reader, std::vector<std::string>* kept) {
  Fields& body = context.body;
  Reservation& memory = *context.memory;
  ResponseStore& store = context.service.responses();
  size_t count = 0;
  const auto read = [&](Fields& item) {
    constexpr size_t kMaxItems = 16384;
    if (++count > kMaxItems) {
      throw ApiError(
          error("the conversation has more than {} items", kMaxItems).cure("start a new one"),
          "input");
    }
    reader.read(item);
    if (kept != nullptr) kept->push_back(dump_json(item.json()));
  };
  const auto read_stored = [&](const std::string& text, const std::string& path) {
    const Json json = parse_body(text, memory);
    Fields item(json, path);
    read(item);
  };

  const std::optional<std::string> previous = body.text("previous_response_id");
  if (previous) {
    const auto texts = store.find_conversation(context.api_key, *previous, memory);
    if (!texts)
      throw ApiError(not_stored(*previous), "previous_response_id", 400,
                     "previous_response_not_found");
    for (const std::string& text : *texts) read_stored(text, "previous_response_id");
  }
  const Json* input = body.any("input");
  if (input != nullptr && input->is_string()) {
    const Json message{{"role", "user"}, {"content", *input}};
    Fields item(message, "input");
    return read(item);
  }
  if (input != nullptr ? !input->is_array() || (input->empty() && !previous) : !previous)
    throw body.invalid("input", "a string or a list of items");
  for (Fields& item : body.sections("input")) {
    const bool is_bare_id = item.any("id") != nullptr && item.any("role") == nullptr;
    if (item.text("type").value_or(is_bare_id ? "item_reference" : "") != "item_reference") {
      read(item);
      continue;
    }
    const std::string id = item.required_text("id");
    const std::optional<std::string> text = store.find_output_item(context.api_key, id, memory);
    if (!text) throw ApiError(not_stored(id), item.path_of("id"), 404);
    read_stored(*text, item.path());
  }
}

void read_reasoning_context(Fields& reasoning, ChatRequest& chat) {
  const std::string mode = reasoning.text("context").value_or("auto");
  if (mode == "current_turn") {
    bool is_earlier = false;
    for (auto message = chat.messages.rbegin(); message != chat.messages.rend(); ++message) {
      is_earlier = is_earlier || (*message)["role"] == "user";
      if (is_earlier) message->erase("reasoning_content");
    }
  } else if (mode == "all_turns") {
    // Each family has its own name for this switch.
    chat.template_kwargs.emplace("preserve_thinking", true);
    chat.template_kwargs.emplace("clear_thinking", false);
    chat.template_kwargs.emplace("truncate_history_thinking", false);
  } else if (mode != "auto") {
    throw reasoning.invalid("context", "auto, current_turn or all_turns");
  }
}

}  // namespace

ChatRequest read_responses_input(RouteContext& context, ResponseSetup& setup) {
  Fields& body = context.body;
  ChatRequest chat;
  ToolReader tools(chat);
  setup.listed_tools = tools.read_request_tools(body);
  ItemReader reader(chat.messages, tools, *context.memory);
  // The instructions are no item, so a response that continues this one does not inherit them.
  if (const auto instructions = body.text("instructions")) reader.add("system", *instructions);
  read_items(context, reader, body.flag("store").value_or(true) ? &setup.items.emplace() : nullptr);
  if (chat.messages.empty()) throw body.invalid("input", "a list with at least one message");
  tools.read_choice(body);
  setup.tools = tools.take_tools();
  read_template_fields(body, chat);

  if (std::optional<Fields> text = body.section("text")) {
    chat.response_format = read_response_format(*text, "format", nullptr);
    if (const auto verbosity = text->text("verbosity"))
      chat.template_kwargs.emplace("verbosity", *verbosity);
    text->finish();
  }
  if (std::optional<Fields> reasoning = body.section("reasoning")) {
    chat.reasoning_effort = reasoning->text("effort");
    read_reasoning_context(*reasoning, chat);
    reasoning->unsupported("mode", R"("standard")");
    // Summaries are ignored, since the full reasoning is returned.
    reasoning->accept({"summary", "generate_summary"});
    reasoning->finish();
  }
  return chat;
}

}  // namespace kbit::server
