#include "server/routes/responses/reply.h"

#include <array>
#include <memory>
#include <utility>

#include "server/response_store.h"
#include "server/routes/reply.h"
#include "server/routes/responses/custom_input.h"

namespace kbit::server {
namespace {

/// The members of a request that its response repeats.
constexpr auto kRepeatedKeys = std::to_array(
    {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id",
     "reasoning", "temperature", "text", "tool_choice", "tools", "top_p"});

/// A stream ends with four events that each hold the whole text, and has three that hold the whole
/// response.
OutputCosts costs_of_response(const Json& request, bool is_streamed, const ResponseSetup& setup) {
  OutputCosts costs = is_streamed ? OutputCosts{.text = 26, .logprob = 2000}
                                  : OutputCosts{.text = 12, .logprob = 700};
  std::uint64_t copies = is_streamed ? 12 : 4;
  if (setup.items) {
    // The store is given the response and the items, and copies those that are new to it.
    costs.text += 4;
    costs.logprob += 200;
    copies += 2;
    for (const std::string& item : *setup.items) costs.repeated += 256 + 3 * item.size();
  }
  for (const auto& [name, tool] : setup.tools) costs.repeated += 256 + 2 * name.size();
  for (const char* key : kRepeatedKeys) {
    if (request.contains(key)) costs.repeated += copies * parsed_bytes(dump_json(request[key]));
  }
  return costs;
}

/// How one kind of output item is spelled.
struct ItemForm {
  const char* type;
  const char* id_prefix;
  /// The events that stream its text are `response.EVENT.delta` and `.done`. Null if it has none.
  const char* event;
  /// The member that holds the whole text: a call's own, or that of the item's content part.
  const char* text_key;
  bool is_call = true;
};

constexpr ItemForm kMessageItem{"message", "msg_", "output_text", "text", false};
constexpr ItemForm kReasoningItem{"reasoning", "rs_", "reasoning_text", "text", false};
constexpr ItemForm kFunctionCallItem{"function_call", "fc_", "function_call_arguments",
                                     "arguments"};
constexpr ItemForm kCustomCallItem{"custom_tool_call", "ctc_", "custom_tool_call_input", "input"};
constexpr ItemForm kSearchCallItem{"tool_search_call", "tsc_", nullptr, "arguments"};

class ResponsesReply final : public Reply {
 public:
  ResponsesReply(RouteContext& context, GenerationRequest given, const OutputCosts& costs,
                 ResponseSetup setup)
      : Reply(context, std::move(given), "resp_", costs),
        parser_(generation.format),
        tools_(std::move(setup.tools)),
        items_(std::move(setup.items)),
        store_(context.service.responses()),
        api_key_(context.api_key) {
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
    response_["tools"] = std::move(setup.listed_tools);
    response_["store"] = items_.has_value();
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
        open_call(piece.text);
        continue;
      }
      if (piece.kind != Kind::arguments)
        open_text(piece.kind == Kind::content ? kMessageItem : kReasoningItem);
      const std::string delta =
          form_ == &kCustomCallItem ? custom_input_.read(piece.text) : piece.text;
      if (delta.empty()) continue;
      text_ += delta;
      report_text("delta", "delta", delta, std::exchange(new_logprobs_, Json::array()));
    }
    is_cut_off_ = event.finish == Finish::length;
  }

  void on_end() override {
    if (form_ == nullptr) open_text(kMessageItem);
    const char* status = is_cut_off_ ? "incomplete" : "completed";
    const bool is_broken_call = form_ == &kCustomCallItem ? custom_input_.is_cut_off()
                                                          : form_->is_call && !Json::accept(text_);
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
    if (items_) store();
    if (!generation.is_streamed) return respond(dump_json(response_));
    announce(std::string("response.") + status, true);
  }

  void on_failure(const ApiError& failure) override {
    response_["status"] = "failed";
    response_["store"] = false;
    response_["error"]["code"] = "server_error";
    response_["error"]["message"] = failure.what();
    announce("response.failed", true);
  }

  /// Stores the finished response. If there is no room, the response says that it is not stored.
  void store() {
    StoredResponse stored{id, dump_json(response_), std::move(*items_)};
    for (Json item : response_["output"]) {
      if (item["type"] == "message") item["content"][0].erase("logprobs");
      stored.items.push_back(dump_json(item));
      stored.output_ids.push_back(item["id"].get<std::string>());
    }
    response_["store"] = store_.add(api_key_, std::move(stored));
  }

  /// Closes the open item, and starts the next with its own `members`.
  void open(const ItemForm& form, const Json& members) {
    if (form_ != nullptr) close("completed");
    form_ = &form;
    item_ = {{"id", new_id(form.id_prefix)}, {"type", form.type}};
    item_.update(members);
    item_["status"] = "in_progress";
    report("response.output_item.added", "item", item_);
  }

  /// Starts a message or reasoning, unless the open item is one.
  void open_text(const ItemForm& form) {
    if (form_ == &form) return;
    Json members =
        &form == &kMessageItem ? Json{{"role", "assistant"}} : Json{{"summary", Json::array()}};
    members["content"] = Json::array();
    open(form, members);
    report("response.content_part.added", "part", take_part());
  }

  void open_call(const std::string& function_name) {
    const auto known = tools_.find(function_name);
    const ClientTool tool =
        known != tools_.end() ? known->second : ClientTool{.name = function_name};
    Json members{{"call_id", new_call_id()}};
    if (tool.kind == ClientTool::Kind::tool_search) {
      members["execution"] = "client";
      members["arguments"] = Json::object();
      return open(kSearchCallItem, members);
    }
    const ItemForm& form =
        tool.kind == ClientTool::Kind::custom ? kCustomCallItem : kFunctionCallItem;
    members["name"] = tool.name;
    if (tool.tool_namespace) members["namespace"] = *tool.tool_namespace;
    members[form.text_key] = "";
    open(form, members);
    custom_input_ = {};
  }

  void close(const char* status) {
    report_text("done", form_->text_key, text_, logprobs_);
    if (form_ == &kSearchCallItem) {
      try {
        item_[form_->text_key] = parse_json(text_, "the arguments");
      } catch (const Error&) {
        status = "incomplete";
      }
    } else if (form_->is_call) {
      item_[form_->text_key] = text_;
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
    json["type"] = form_->event;
    json["text"] = text_;
    if (form_ != &kMessageItem) return json;
    json["annotations"] = Json::array();
    json["logprobs"] = std::exchange(logprobs_, Json::array());
    return json;
  }

  void report_text(std::string_view step, const std::string& key, const std::string& text,
                   const Json& logprobs) {
    if (form_->event == nullptr) return;
    report(fmt::format("response.{}.{}", form_->event, step), key, text, logprobs);
  }

  /// Sends an event about the open item. Only those about a message's text have `logprobs`.
  void report(const std::string& type, const std::string& key, const Json& value,
              const Json& logprobs = {}) {
    if (key == "delta") logprobs_.insert(logprobs_.end(), logprobs.begin(), logprobs.end());
    if (!generation.is_streamed) return;
    Json event;
    event["output_index"] = response_["output"].size();
    if (key != "item") event["item_id"] = item_["id"];
    if (key != "item" && !form_->is_call) event["content_index"] = 0;
    if (key == "arguments") event["name"] = item_["name"];
    if (form_ == &kMessageItem && !logprobs.is_null()) event["logprobs"] = logprobs;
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
  const ClientTools tools_;
  /// The items before the output, if the response is to be stored.
  std::optional<std::vector<std::string>> items_;
  ResponseStore& store_;
  const std::string api_key_;
  Json response_;
  int events_ = 0;
  bool has_begun_ = false;
  bool is_cut_off_ = false;

  // The open item.
  const ItemForm* form_ = nullptr;
  CustomInputReader custom_input_;
  Json item_;
  std::string text_;
  Json logprobs_ = Json::array();
  /// Log-probabilities of tokens whose text has not arrived yet.
  Json new_logprobs_ = Json::array();
};

}  // namespace

void start_response(RouteContext& context, GenerationRequest generation, ResponseSetup setup) {
  const OutputCosts costs = costs_of_response(context.body.json(), generation.is_streamed, setup);
  Reply::start(
      std::make_shared<ResponsesReply>(context, std::move(generation), costs, std::move(setup)),
      context);
}

}  // namespace kbit::server
