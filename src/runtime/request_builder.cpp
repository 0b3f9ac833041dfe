#include "runtime/request_builder.h"

#include <algorithm>
#include <utility>

#include <fmt/ranges.h>

#include "base/json_numbers.h"
#include "base/log.h"
#include "text/chat/chat_request.h"
#include "text/chat/prefill.h"
#include "text/output/call_pattern.h"
#include "text/output/history_repair.h"
#include "text/output/output_syntax.h"

namespace kbit {
namespace {

const Json& member_or_null(const Json& object, const char* key) {
  static const Json kNull;
  return object.is_object() && object.contains(key) ? object[key] : kNull;
}

/// Returns the schema that a response format demands, or null.
Json schema_of_format(const std::string& text) {
  if (text.empty()) return nullptr;
  Json format = parse_json_as_spelled(text, spell_options("--response-format"));
  const Json& type = member_or_null(format, "type");
  if (type == "text") return nullptr;
  if (type == "json_object") {
    const Json& schema = member_or_null(format, "schema");
    return schema.is_null() ? Json{{"type", "object"}} : schema;
  }
  if (type != "json_schema" && format.is_object() && !format.contains("json_schema")) return format;
  const Json& nested = member_or_null(format, "json_schema");
  const Json& schema = member_or_null(nested.is_null() ? format : nested, "schema");
  if (schema.is_object()) return schema;
  throw error("--response-format has no schema")
      .cure("give a JSON Schema, alone or under json_schema.schema");
}

grammar::OutputConstraint constraint_of(const GenerateOptions& options) {
  using grammar::OutputConstraint;
  Json schema = schema_of_format(options.response_format);
  if (options.structured_outputs.empty())
    return schema.is_null() ? OutputConstraint() : OutputConstraint::owning(std::move(schema));
  if (!schema.is_null()) {
    throw error("--structured-outputs and --response-format both constrain the output")
        .cure("give one of them");
  }
  const auto given = std::make_shared<const Json>(
      parse_json_as_spelled(options.structured_outputs, spell_options("--structured-outputs")));
  OutputConstraint constraint = OutputConstraint::from_structured_outputs(*given);
  if (!constraint.storage) constraint.storage = given;
  return constraint;
}

}  // namespace

RequestBuilder::RequestBuilder(Model::State& model, const GenerateOptions& options)
    : model_(model),
      ignores_eos_(options.ignore_eos),
      tool_choice_(options.tool_choice),
      constraint_(constraint_of(options)) {
  const GenerationConfig& config = model.generation;
  std::call_once(model.generation_noted, [&] {
    if (config.unsupported_keys().empty()) return;
    log::info("note: {} sets {}, which kbit does not apply", config.origin(),
              fmt::join(config.unsupported_keys(), ", "));
  });
  settings_ = {.max_tokens = config.max_tokens(options),
               .min_tokens = config.min_tokens(options),
               .sampling = config.sampling(options),
               .tokenizer = model.text_tokenizer(),
               .stop = config.stop(options)};
  if (!ignores_eos_) {
    settings_.end_ids = config.end_ids();
    for (const TokenId id : settings_.tokenizer->stop_ids()) settings_.end_ids.push_back(id);
  }
  if (options.top_logprobs < 0 || options.top_logprobs > model.info.vocab_size) {
    throw error("top_logprobs is {}", options.top_logprobs)
        .cure("set it between 0 and the vocabulary's size of {}", model.info.vocab_size);
  }
  if (options.logprobs || options.top_logprobs > 0) settings_.logprobs = options.top_logprobs;
  // A bad schema is the call's fault, and not that of its first prompt.
  if (constraint_) complete({}, {}, {}, "");
}

PreparedRequest RequestBuilder::for_text(std::string_view prompt) {
  return complete(model_.require_tokenizer().encode(prompt), {}, callable_tools(Json(), true), "");
}

PreparedRequest RequestBuilder::for_chat(Json conversation) {
  const text::ChatFormat& plain = model_.require_chat();
  if (!chat_) {
    chat_ = ChatSyntax{text::detect_reasoning_syntax(plain),
                       text::syntax_stop_ids(plain, *settings_.tokenizer)};
  }
  const bool has_tools = text::uses_tools(text::chat_variables(conversation));
  if (has_tools && !tool_chat_) tool_chat_ = text::find_tool_chat(plain);
  // No prompt may depend on whether an earlier one had tools.
  const text::ChatFormat& chat = has_tools ? tool_chat_->format : plain;
  const text::OutputSyntax own{chat_->reasoning, has_tools ? tool_chat_->syntax : nullptr};
  const Json listed = member_or_null(conversation, "tools");
  const Json* schema = constraint_.schema();
  if (schema != nullptr && chat.template_source().find("response_format") != std::string::npos) {
    conversation["chat_template_kwargs"].emplace(
        "response_format", Json{{"type", "json_schema"}, {"json_schema", {{"schema", *schema}}}});
  }
  own.check_effort(conversation, chat);
  text::prepare_conversation(conversation, chat, own);
  RenderedChat rendered = chat.render(conversation);

  text::OutputFormat format{.syntax = constraint_ ? nullptr : own.tools};
  const std::vector<CallableTool> tools = callable_tools(listed, own.tools != nullptr);
  if (!tools.empty()) expect_calls(tools, *own.tools, format);
  if (own.reasoning != nullptr)
    format.expect_reasoning(*own.reasoning, rendered, *settings_.tokenizer);
  if (const std::optional<std::string> prefill = text::find_prefill(conversation)) {
    if (must_call() || constraint_) throw text::constrained_prefill_error();
    format.expect_continuation(*prefill);
  }
  PreparedRequest prepared =
      complete(std::move(rendered.ids), std::move(format), tools, dump_json(listed));
  std::vector<TokenId>& end_ids = prepared.request.end_ids;
  if (!ignores_eos_) end_ids.insert(end_ids.end(), chat_->stop_ids.begin(), chat_->stop_ids.end());
  return prepared;
}

std::vector<CallableTool> RequestBuilder::callable_tools(const Json& listed, bool knows_syntax) {
  const bool is_named = must_call() && tool_choice_ != "required";
  std::vector<CallableTool> tools;
  for (const Json& tool : listed) {
    const Json& function = tool.contains("function") ? tool["function"] : tool;
    const Json& named = member_or_null(function, "name");
    const std::string name = named.is_string() ? named.get<std::string>() : "";
    // A template may have built-in tools of any shape, whose calls stay in the content.
    if (name.empty() || !std::ranges::all_of(name, text::is_tool_name_character)) continue;
    if (is_named && name != tool_choice_) continue;
    if (std::ranges::count(tools, name, &CallableTool::name) > 0) continue;
    const Json& parameters = member_or_null(function, "parameters");
    tools.push_back({name, parameters.is_object() ? &parameters : nullptr,
                     member_or_null(function, "strict") == true});
  }
  if (must_call() && tools.empty()) {
    throw error("tool_choice is '{}', but the prompt has no such tool", tool_choice_)
        .cure("give tools, and set it to auto, required or the name of one of them");
  }
  if (tools.empty() || knows_syntax) return tools;
  if (must_call()) {
    throw error("kbit does not know how the model writes tool calls")
        .cure("give a --chat-template that supports tools");
  }
  if (!std::exchange(has_warned_, true))
    log::warning("the chat template has no known format for tool calls, so none are parsed");
  return {};
}

PreparedRequest RequestBuilder::complete(std::vector<TokenId> ids, text::OutputFormat format,
                                         const std::vector<CallableTool>& tools,
                                         const std::string& tools_key) {
  Request request = settings_;
  request.prompt = std::move(ids);
  format.calls_may_follow_text = !constraint_;
  request.shown_ids = format.find_special_markers(*request.tokenizer);
  if (tools.empty() && !constraint_) return {std::move(request), std::move(format)};

  std::string key = fmt::format("{} {} {}", static_cast<int>(format.reasoning),
                                fmt::ptr(format.reasoning_syntax), tools_key);
  if (key != grammar_key_) {
    grammar::AnswerRules rules{.format = format,
                               .must_call = must_call() && !tools.empty(),
                               .may_call_several = !must_call() || tool_choice_ == "required",
                               .content = constraint_};
    for (const CallableTool& tool : tools)
      rules.arguments.push_back(tool.is_strict || must_call() ? tool.parameters : nullptr);
    grammar_ = std::make_shared<grammar::Grammar>(
        grammar::answer_grammar(rules, *request.tokenizer, Reservation()));
    grammar_key_ = std::move(key);
  }
  std::call_once(model_.trie_built,
                 [&] { model_.trie = std::make_shared<grammar::TokenTrie>(*request.tokenizer); });
  request.grammar = grammar_;
  request.trie = model_.trie;
  return {std::move(request), std::move(format)};
}

}  // namespace kbit
