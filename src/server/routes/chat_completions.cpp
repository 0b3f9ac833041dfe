// POST /v1/chat/completions
#include "server/routes/openai_chat.h"
#include "server/routes/reply.h"

namespace kbit::server {
namespace {

void append_text(Json& target, const std::string& text) {
  if (target.is_null()) target = "";
  target.get_ref<std::string&>() += text;
}

class ChatReply final : public Reply {
 public:
  ChatReply(RouteContext& context, GenerationRequest given, const OutputCosts& costs)
      : Reply(context, std::move(given), "chatcmpl-", costs),
        choices_(generation.choices, Choice{text::OutputParser(generation.format)}) {}

 private:
  static constexpr const char* kChunk = "chat.completion.chunk";

  struct Choice {
    text::OutputParser parser;
    /// What has not been sent: the whole message, or one delta.
    Json message = Json::object();
    /// Without streaming, the log-probability entries as JSON text. A JSON tree would take seven
    /// times the memory.
    std::string logprobs;
    int calls = 0;
    /// The arguments of the last tool call, which a stop string may cut short.
    std::string arguments;
    bool has_begun = false;
    Json finish_reason;
  };

  void on_event(size_t index, const Event& event) override {
    Choice& choice = choices_[index];
    if (!std::exchange(choice.has_begun, true)) {
      choice.message["role"] = "assistant";
      choice.message["content"] = generation.format.tools.empty() ? Json("") : Json();
      choice.message["refusal"] = nullptr;
      if (generation.is_streamed) send_delta(index);
    }
    for (const text::OutputPiece& piece : parse(choice.parser, event)) add(choice, piece);
    if (generation.is_streamed && (!choice.message.empty() || event.logprobs)) {
      send_delta(index, event.logprobs);
    } else if (event.logprobs) {
      if (!choice.logprobs.empty()) choice.logprobs += ',';
      choice.logprobs += dump_json(describe(*event.logprobs));
    }
    if (event.finish == Finish::none) return;

    const char* stopped = Json::accept(choice.arguments) ? "tool_calls" : "stop";
    choice.finish_reason = event.finish == Finish::length ? "length" : stopped;
    if (generation.is_streamed) return send_delta(index);
    if (choice.calls == 0) append_text(choice.message["content"], "");
  }

  void add(Choice& choice, const text::OutputPiece& piece) {
    using enum text::OutputPiece::Kind;
    Json& message = choice.message;
    if (piece.kind == content) return append_text(message["content"], piece.text);
    if (piece.kind == reasoning) {
      // Clients differ in the name that they expect for this field.
      append_text(message["reasoning"], piece.text);
      return append_text(message["reasoning_content"], piece.text);
    }
    Json& calls = message["tool_calls"];
    if (piece.kind == call) {
      ++choice.calls;
      choice.arguments.clear();
    } else {
      choice.arguments += piece.text;
    }
    if (piece.kind == call || calls.empty()) {
      calls.push_back(Json::object());
      if (generation.is_streamed) calls.back()["index"] = choice.calls - 1;
    }
    Json& last = calls.back();
    if (piece.kind == call) {
      last["id"] = new_call_id();
      last["type"] = "function";
      last["function"]["name"] = piece.text;
    }
    append_text(last["function"]["arguments"], piece.kind == arguments ? piece.text : "");
  }

  /// Takes a choice's pending message as JSON, without its log-probabilities.
  Json take(size_t index, const char* key) {
    Choice& choice = choices_[index];
    Json json;
    json["index"] = index;
    json[key] = std::exchange(choice.message, Json::object());
    json["finish_reason"] = choice.finish_reason;
    return json;
  }

  void send_delta(size_t index, const std::optional<TokenLogprobs>& logprobs = {}) {
    Json json = take(index, "delta");
    Json& listed = json["logprobs"];
    if (logprobs) {
      listed["refusal"] = nullptr;
      listed["content"].push_back(describe(*logprobs));
    }
    send_chunk(kChunk, std::move(json));
  }

  void on_end() override {
    if (generation.is_streamed) return finish_choices(kChunk, {});
    std::vector<std::string> all;
    for (size_t index = 0; index < choices_.size(); ++index) {
      std::string& text = all.emplace_back(dump_json(take(index, "message")));
      const std::string listed = std::exchange(choices_[index].logprobs, {});
      text.pop_back();
      if (listed.empty()) {
        text += R"(,"logprobs":null})";
      } else {
        constexpr std::string_view kStart = R"(,"logprobs":{"refusal":null,"content":[)";
        constexpr std::string_view kEnd = "]}}";
        text.reserve(text.size() + kStart.size() + listed.size() + kEnd.size());
        text.append(kStart).append(listed).append(kEnd);
      }
    }
    finish_choices("chat.completion", std::move(all));
  }

  std::vector<Choice> choices_;
};

}  // namespace

void chat_completions_route(RouteContext& context) {
  Fields& body = context.body;
  GenerationRequest generation = request_for_model(context);
  generation.prompt_field = "messages";
  const std::optional<int> old_limit = body.integer("max_tokens", 1);
  const std::optional<int> limit = body.integer("max_completion_tokens", 1);
  read_settings(body, generation, limit ? limit : old_limit);
  read_choices(body, generation);
  const int top = body.integer("top_logprobs", 0, kMaxLogprobs).value_or(0);
  if (body.flag("logprobs").value_or(false)) {
    generation.settings.logprobs = top;
  } else if (top > 0) {
    throw body.invalid("logprobs", "true, for top_logprobs,");
  }
  // Predicted outputs affect only speed, and so can be ignored.
  body.accept({"prediction"});
  body.unsupported("modalities", R"(["text"])");
  body.unsupported("verbosity", R"("medium")");
  body.unsupported("echo", "false");
  body.unsupported("audio");
  if (body.any("web_search_options") != nullptr) throw body.invalid("web_search_options", "null");
  body.unsupported("functions", "null", "use tools");
  body.unsupported("function_call", R"("none")", "use tool_choice");

  ChatRequest chat = read_chat(body, *context.memory);
  chat.response_format = read_output_constraint(body, *context.memory);
  prepare_chat(context, std::move(chat), generation);
  const OutputCosts costs = generation.is_streamed ? OutputCosts{.text = 4, .logprob = 0}
                                                   : OutputCosts{.text = 10, .logprob = 160};
  Reply::start(std::make_shared<ChatReply>(context, std::move(generation), costs), context);
}

}  // namespace kbit::server
