#include <utility>

#include <nlohmann/json.hpp>

#include "base/clock.h"
#include "base/json_numbers.h"
#include "base/random.h"
#include "runtime/generation_writer.h"
#include "runtime/model_state.h"
#include "runtime/request_builder.h"

namespace kbit {
namespace {

/// Generates `n` answers to each of `prompts`, as one batch.
std::vector<Generation> generate_answers(Model::State& model,
                                         std::span<const PreparedRequest> prompts, int n,
                                         const TextCallback& on_text) {
  if (n < 1) throw error("n is {}", n).cure("set it to 1 or more");
  EngineCall call(model);
  std::vector<GenerationWriter> writers;
  for (const PreparedRequest& prompt : prompts) {
    for (int choice = 0; choice < n; ++choice) {
      Request request = prompt.request;
      // These are the seeds of the server's choices.
      if (choice > 0) request.sampling.seed = mix_bits(request.sampling.seed) + choice;
      writers.emplace_back(request, prompt.format);
      call.submit(std::move(request));
    }
  }
  for (const Stopwatch clock; call.busy();) {
    for (const Event& event : call.step()) {
      const std::string_view piece = writers[call.index_of(event)].add(event, clock.seconds());
      if (on_text && !piece.empty()) on_text(piece);
    }
  }
  std::vector<Generation> results;
  results.reserve(writers.size());
  for (GenerationWriter& writer : writers) results.push_back(std::move(writer.result));
  return results;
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

size_t EngineCall::submit(Request request) {
  request.adapter = model_.adapter;
  const RequestId id = engine_.submit(std::move(request));
  if (submitted_ == 0) first_id_ = id;
  KBIT_CHECK(id == first_id_ + submitted_);
  return submitted_++;
}

EngineCall::~EngineCall() {
  for (size_t i = 0; i < submitted_; ++i) engine_.cancel(first_id_ + i);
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
  require_chat();
  RequestBuilder builder(*this, settings);
  std::vector<PreparedRequest> requests;
  requests.reserve(conversations.size());
  for (const Conversation& conversation : conversations)
    requests.push_back(
        builder.for_chat(parse_json_as_spelled(conversation.json(), "the conversation")));
  return generate_answers(*this, requests, settings.n, on_text);
}

std::vector<Generation> Model::State::generate(std::span<const std::string> prompts,
                                               const GenerateOptions& settings,
                                               const TextCallback& on_text) {
  RequestBuilder builder(*this, settings);
  std::vector<PreparedRequest> requests;
  requests.reserve(prompts.size());
  for (const std::string& prompt : prompts) requests.push_back(builder.for_text(prompt));
  return generate_answers(*this, requests, settings.n, on_text);
}

}  // namespace kbit
