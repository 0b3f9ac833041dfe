// POST /v1/responses, without anything that needs a stored response.
#include <array>

#include "server/routes/openai_chat.h"
#include "server/routes/reply.h"

namespace kbit::server {
namespace {

/// The members of a request that its response repeats.
constexpr auto kRepeatedKeys =
    std::to_array({"instructions", "max_output_tokens", "metadata", "parallel_tool_calls",
                   "reasoning", "temperature", "text", "tool_choice", "tools", "top_p"});

/// A stream ends with four events that each hold the whole text, and has three that hold the whole
/// response.
OutputCosts costs_of_response(const Json& request, bool is_streamed) {
  OutputCosts costs = is_streamed ? OutputCosts{.text = 24, .logprob = 2000}
                                  : OutputCosts{.text = 10, .logprob = 700};
  for (const char* key : kRepeatedKeys) {
    if (request.contains(key))
      costs.repeated += (is_streamed ? 12 : 4) * parsed_bytes(dump_json(request[key]));
  }
  return costs;
}

class ResponsesReply final : public Reply {
 public:
  ResponsesReply(RouteContext& context, GenerationRequest given, const OutputCosts& costs)
      : Reply(context, std::move(given), "resp_", costs), parser_(generation.format) {
    static const Json kDefaults = parse_json(R"({
        "object": "response", "status": "in_progress", "error": null, "incomplete_details": null,
        "output": [], "usage": null, "store": false, "previous_response_id": null,
        "truncation": "disabled", "instructions": null, "max_output_tokens": null, "metadata": {},
        "parallel_tool_calls": true, "reasoning": null, "text": {"format": {"type": "text"}},
        "tool_choice": "auto", "tools": []})",
                                             "a response");
    response_["id"] = id;
    response_["created_at"] = created;
    response_["model"] = generation.model_name;
    response_.update(kDefaults);
    response_["temperature"] = generation.settings.sampling.temperature;
    response_["top_p"] = generation.settings.sampling.top_p;
    const Json& request = context.body.json();
    for (const char* key : kRepeatedKeys) {
      if (request.contains(key) && !request[key].is_null()) response_[key] = request[key];
    }
  }

 private:
  using Kind = text::OutputPiece::Kind;

  void on_event(size_t /*choice*/, const Event& event) override {
    if (!std::exchange(has_begun_, true)) {
      announce("response.created");
      announce("response.in_progress");
    }
    if (event.logprobs && !parser_.is_reasoning())
      new_logprobs_.push_back(describe(*event.logprobs));
    for (const text::OutputPiece& piece : parse(parser_, event)) {
      if (piece.kind == Kind::call) {
        open(Kind::arguments, piece.text);
        continue;
      }
      if (kind_ != piece.kind) open(piece.kind);
      text_ += piece.text;
      report(text_event("delta"), "delta", piece.text, std::exchange(new_logprobs_, Json::array()));
    }
    is_cut_off_ = event.finish == Finish::length;
  }

  void on_end() override {
    if (!kind_) open(Kind::content);
    const char* status = is_cut_off_ ? "incomplete" : "completed";
    const bool is_broken_call = kind_ == Kind::arguments && !Json::accept(text_);
    close(is_broken_call ? "incomplete" : status);
    response_["status"] = status;
    if (is_cut_off_) response_["incomplete_details"]["reason"] = "max_output_tokens";
    Json& counts = response_["usage"];
    counts["input_tokens"] = usage.prompt;
    counts["input_tokens_details"]["cached_tokens"] = usage.cached;
    counts["input_tokens_details"]["cache_write_tokens"] = 0;
    counts["output_tokens"] = usage.generated;
    counts["output_tokens_details"]["reasoning_tokens"] = usage.reasoning;
    counts["total_tokens"] = usage.prompt + usage.generated;
    if (!generation.is_streamed) return respond(dump_json(response_));
    announce(std::string("response.") + status, true);
  }

  void on_failure(const ApiError& failure) override {
    response_["status"] = "failed";
    response_["error"]["code"] = "server_error";
    response_["error"]["message"] = failure.what();
    announce("response.failed", true);
  }

  /// Starts the next output item. `name` is the tool's, for a function call.
  void open(Kind kind, const std::string& name = {}) {
    if (kind_) close("completed");
    kind_ = kind;
    item_ = Json::object();
    if (kind == Kind::arguments) {
      item_["id"] = new_id("fc_");
      item_["type"] = "function_call";
      item_["call_id"] = new_call_id();
      item_["name"] = name;
      item_["arguments"] = "";
    } else {
      const bool is_message = kind == Kind::content;
      item_["id"] = new_id(is_message ? "msg_" : "rs_");
      item_["type"] = is_message ? "message" : "reasoning";
      item_[is_message ? "role" : "summary"] = is_message ? Json("assistant") : Json::array();
      item_["content"] = Json::array();
    }
    item_["status"] = "in_progress";
    report("response.output_item.added", "item", item_);
    if (kind != Kind::arguments) report("response.content_part.added", "part", take_part());
  }

  void close(const char* status) {
    const bool is_call = kind_ == Kind::arguments;
    report(text_event("done"), is_call ? "arguments" : "text", text_, logprobs_);
    if (is_call) {
      item_["arguments"] = text_;
    } else {
      item_["content"].push_back(take_part());
      report("response.content_part.done", "part", item_["content"].back());
    }
    item_["status"] = status;
    report("response.output_item.done", "item", item_);
    response_["output"].push_back(std::exchange(item_, {}));
    text_.clear();
    logprobs_.clear();
  }

  /// The open item's content part. It moves `logprobs_` into the result.
  Json take_part() {
    Json json;
    json["type"] = kind_ == Kind::content ? "output_text" : "reasoning_text";
    json["text"] = text_;
    if (kind_ != Kind::content) return json;
    json["annotations"] = Json::array();
    json["logprobs"] = std::exchange(logprobs_, Json::array());
    return json;
  }

  std::string text_event(std::string_view step) const {
    const char* text = kind_ == Kind::content ? "output_text" : "reasoning_text";
    return fmt::format("response.{}.{}",
                       kind_ == Kind::arguments ? "function_call_arguments" : text, step);
  }

  /// Sends an event about the open item. Only those about a message's text have `logprobs`.
  void report(const std::string& type, const std::string& key, const Json& value,
              const Json& logprobs = {}) {
    if (key == "delta") logprobs_.insert(logprobs_.end(), logprobs.begin(), logprobs.end());
    if (!generation.is_streamed) return;
    Json event;
    event["output_index"] = response_["output"].size();
    if (key != "item") event["item_id"] = item_["id"];
    if (key != "item" && kind_ != Kind::arguments) event["content_index"] = 0;
    if (key == "arguments") event["name"] = item_["name"];
    if (kind_ == Kind::content && !logprobs.is_null()) event["logprobs"] = logprobs;
    event[key] = value;
    emit(type, std::move(event), false);
  }

  /// Sends an event about the whole response.
  void announce(const std::string& type, bool is_last = false) {
    if (generation.is_streamed) emit(type, {{"response", response_}}, is_last);
  }

  void emit(const std::string& type, Json event, bool is_last) {
    event["type"] = type;
    event["sequence_number"] = events_++;
    send(event, type, is_last);
  }

  text::OutputParser parser_;
  Json response_;
  int events_ = 0;
  bool has_begun_ = false;
  bool is_cut_off_ = false;

  // The open item.
  std::optional<Kind> kind_;
  Json item_;
  std::string text_;
  Json logprobs_ = Json::array();
  /// Log-probabilities of tokens whose text has not arrived yet.
  Json new_logprobs_ = Json::array();
};

}  // namespace

void responses_route(RouteContext& context) {
  Fields& body = context.body;
  GenerationRequest generation = request_for_model(context);
  generation.prompt_field = "input";
  read_settings(body, generation, body.integer("max_output_tokens", 1));
  for (const char* key : {"previous_response_id", "conversation", "prompt"})
    body.unsupported(key, "null",
                     "nothing is stored here, so send the whole conversation as input");
  body.unsupported("background", "false");
  body.unsupported("truncation", R"("disabled")");
  // `max_tool_calls` concerns only OpenAI's built-in tools, as do the other values of `include`.
  body.accept({"max_tool_calls"});
  const Json* include = body.list("include");
  const int top = body.integer("top_logprobs", 0, kMaxLogprobs).value_or(0);
  if (top > 0 || (include != nullptr && std::count(include->begin(), include->end(),
                                                   "message.output_text.logprobs") > 0)) {
    generation.settings.logprobs = top;
  }
  prepare_chat(context, read_responses_input(body, *context.memory), generation);
  const OutputCosts costs = costs_of_response(body.json(), generation.is_streamed);
  Reply::start(std::make_shared<ResponsesReply>(context, std::move(generation), costs), context);
}

}  // namespace kbit::server
