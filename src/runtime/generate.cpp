#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/clock.h"
#include "base/log.h"
#include "runtime/model_state.h"

namespace kbit {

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

std::vector<Generation> Model::State::generate(std::vector<std::vector<TokenId>> prompts,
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
  for (std::vector<TokenId>& prompt : prompts) {
    request.prompt = prompt;
    call.submit(request);
    results.push_back({.prompt_ids = std::move(prompt)});
  }
  for (const Stopwatch clock; call.busy();) {
    for (const Event& event : call.step()) {
      Generation& result = results[call.index_of(event)];
      if (result.ids.empty()) result.prefill_seconds = clock.seconds();
      if (!result.ids.empty()) result.decode_seconds = clock.seconds() - result.prefill_seconds;
      if (event.token != kNoToken) result.ids.push_back(event.token);
      result.text += event.text;
      result.finish_reason = event.finish == Finish::stop ? "stop" : "length";
      if (on_text && !event.text.empty()) on_text(event.text);
    }
  }
  return results;
}

}  // namespace kbit
