#include <algorithm>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "base/clock.h"
#include "base/json_numbers.h"
#include "base/log.h"
#include "runtime/model_state.h"
#include "text/chat/chat_request.h"
#include "text/output/history.h"
#include "text/output/message_placement.h"
#include "text/output/output_parser.h"
#include "text/output/output_syntax.h"

namespace kbit {
namespace {

/// Splits an output into reasoning and content, and writes its text with <think> tags.
class OutputWriter {
 public:
  explicit OutputWriter(text::OutputFormat format) : parser_(std::move(format)) {}

  /// Adds the event's text to `result`, and returns what `result.text` has grown by.
  std::string_view add(const Event& event, Generation& result) {
    const size_t before = result.text.size();
    if (event.shown) parser_.mark_special(*event.shown);
    for (const text::OutputPiece& piece : parser_.push(event.text, event.finish != Finish::none)) {
      const bool is_reasoning = piece.kind == text::OutputPiece::Kind::reasoning;
      if (std::exchange(is_in_tags_, is_reasoning) != is_reasoning) {
        result.text += is_reasoning ? fmt::format("{}\n", text::kThinkTags.opener)
                                    : fmt::format("\n{}\n\n", text::kThinkTags.closer);
      }
      (is_reasoning ? result.reasoning : result.content) += piece.text;
      result.text += piece.text;
    }
    return std::string_view(result.text).substr(before);
  }

 private:
  text::OutputParser parser_;
  bool is_in_tags_ = false;
};

bool uses_tools(const Json& request) {
  return text::has_list(request, "tools") ||
         std::ranges::any_of(request["messages"], [](const Json& message) {
           return text::has_list(message, "tool_calls");
         });
}

}  // namespace

Error not_finite_error() {
  return error("the model's logits are not finite")
      .cure("check the checkpoint for infinite or NaN weights, and load it with --dtype auto");
}

EngineCall::EngineCall(Model::State& model)
    : lock_(model.shared->mutex), model_(model), engine_(*model.engine) {
  if (engine_.busy()) {
    throw error("a callback used the model that was calling it")
        .cure("wait until the call returns");
  }
}

OpenedModel EngineCall::reopened(LoadOptions& options) const {
  OpenedModel opened = *model_.source;
  if (opened.workers) {
    throw error("a loaded model of several ranks can only generate and score text")
        .cure("close it, and give its name in its place");
  }
  opened.loaded = model_.decoder.get();
  options = opened.options;
  return opened;
}

void EngineCall::submit(Request request) {
  request.adapter = model_.adapter;
  ids_.push_back(engine_.submit(std::move(request)));
}

EngineCall::~EngineCall() {
  for (const RequestId id : ids_) engine_.cancel(id);
}

std::span<const Event> EngineCall::step() {
  const std::span<const Event> events = engine_.step();
  for (const Event& event : events) {
    if (event.finish == Finish::failed) throw not_finite_error();
  }
  return events;
}

std::vector<Generation> Model::State::chat(std::span<const Conversation> conversations,
                                           const GenerateOptions& settings,
                                           const TextCallback& on_text) {
  const Tokenizer::State& own = *require_tokenizer().state_;
  const text::ChatFormat& format = own.require_chat();
  const std::vector<TokenId> stop_ids = text::syntax_stop_ids(format, *own.tokenizer);
  text::OutputSyntax syntax{.reasoning = text::detect_reasoning_syntax(format)};
  std::vector<Prompt> prompts;
  for (const Conversation& conversation : conversations) {
    Json request = parse_json_as_spelled(conversation.json(), "the conversation");
    const bool has_tools = uses_tools(text::chat_variables(request));
    if (has_tools && syntax.tools == nullptr) syntax.tools = text::detect_tool_syntax(format);
    text::place_messages(request["messages"], format, syntax, has_tools);
    syntax.adapt(request);
    RenderedChat rendered = format.render(request);
    // Calls stay in the content, with their markers.
    text::OutputFormat expected{.syntax = has_tools ? syntax.tools : nullptr};
    if (syntax.reasoning != nullptr)
      expected.expect_reasoning(*syntax.reasoning, rendered, *own.tokenizer);
    prompts.push_back({std::move(rendered.ids), std::move(expected), stop_ids});
  }
  return generate(std::move(prompts), settings, on_text);
}

std::vector<Generation> Model::State::generate(std::vector<Prompt> prompts,
                                               const GenerateOptions& settings,
                                               const TextCallback& on_text) {
  KBIT_CHECK(tokenizer.has_value());
  std::call_once(generation_noted, [&] {
    if (generation.unsupported_keys().empty()) return;
    log::info("note: {} sets {}, which kbit does not apply", generation.origin(),
              fmt::join(generation.unsupported_keys(), ", "));
  });
  Request request{.max_tokens = generation.max_tokens(settings),
                  .sampling = generation.sampling(settings),
                  .tokenizer = tokenizer->state_->tokenizer,
                  .stop = generation.stop(settings)};
  if (!settings.ignore_eos) {
    request.end_ids = generation.end_ids();
    for (const TokenId id : request.tokenizer->stop_ids()) request.end_ids.push_back(id);
  }

  EngineCall call(*this);
  std::vector<Generation> results;
  std::vector<OutputWriter> writers;
  for (Prompt& prompt : prompts) {
    Request own = request;
    own.prompt = prompt.ids;
    own.shown_ids = prompt.format.find_special_markers(*request.tokenizer);
    if (!settings.ignore_eos)
      own.end_ids.insert(own.end_ids.end(), prompt.stop_ids.begin(), prompt.stop_ids.end());
    call.submit(std::move(own));
    results.push_back({.prompt_ids = std::move(prompt.ids)});
    writers.emplace_back(std::move(prompt.format));
  }
  for (const Stopwatch clock; call.busy();) {
    for (const Event& event : call.step()) {
      Generation& result = results[call.index_of(event)];
      if (result.ids.empty()) result.prefill_seconds = clock.seconds();
      if (!result.ids.empty()) result.decode_seconds = clock.seconds() - result.prefill_seconds;
      result.draft_tokens += event.draft_tokens;
      result.accepted_tokens += event.accepted_tokens;
      if (event.token != kNoToken) result.ids.push_back(event.token);
      const std::string_view piece = writers[call.index_of(event)].add(event, result);
      result.finish_reason = event.finish == Finish::stop ? "stop" : "length";
      if (on_text && !piece.empty()) on_text(piece);
    }
  }
  return results;
}

}  // namespace kbit
