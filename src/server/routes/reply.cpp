#include "server/routes/reply.h"

#include <chrono>

#include <unistd.h>

#include "base/log.h"
#include "base/random.h"
#include "base/utf8.h"
#include "text/tokenizer/detokenizer.h"

namespace kbit::server {
namespace {

std::string bytes_of_token(const text::Tokenizer& tokenizer, TokenId token) {
  const std::string_view spelling = tokenizer.spelling(token);
  return tokenizer.is_special(token) ? std::string(spelling)
                                     : text::token_bytes(tokenizer.detokenizer_rules(), spelling);
}

void check_lengths(const GenerationRequest& generation, int context) {
  const int answer = generation.settings.max_tokens > 0 ? 1 : 0;
  for (const std::vector<TokenId>& prompt : generation.prompts) {
    if (prompt.empty())
      throw ApiError(error("the prompt is empty").cure("give it some text"),
                     generation.prompt_field);
    if (std::ssize(prompt) + answer <= context) continue;
    // Clients match on OpenAI's wording of this error.
    throw ApiError(error("the prompt has {} tokens, but this model's maximum context length is {} "
                         "tokens{}",
                         prompt.size(), context, answer > 0 ? ", including the completion" : "")
                       .cure("shorten it"),
                   generation.prompt_field, 400, "context_length_exceeded");
  }
}

GenerationRequest checked(RouteContext& context, GenerationRequest generation) {
  context.body.finish();
  check_lengths(generation, context.service.info().context);
  if (!generation.settings.pooling)
    check_capacity(context.service, generation.prompts.size() * generation.choices);
  return generation;
}

}  // namespace

std::string new_id(std::string_view prefix, int length) {
  constexpr std::string_view kLetters =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
  // Whoever knows a stored response's id may read it, so ids must not be predictable.
  std::vector<unsigned char> bytes(length);
  KBIT_CHECK(getentropy(bytes.data(), bytes.size()) == 0);
  std::string id(prefix);
  for (const unsigned char byte : bytes) id += kLetters[byte % kLetters.size()];
  return id;
}

std::int64_t unix_time() {
  return std::chrono::system_clock::to_time_t(std::chrono::system_clock::now());
}

Reply::Reply(RouteContext& context, GenerationRequest given, std::string_view id_prefix,
             const OutputCosts& costs)
    : generation(checked(context, std::move(given))),
      id(new_id(id_prefix)),
      created(unix_time()),
      memory_(context, generation, costs) {}

void Reply::start(const std::shared_ptr<Reply>& reply, RouteContext& context) {
  const GenerationRequest& generation = reply->generation;
  Dispatcher& dispatcher = context.service.dispatcher();
  reply->unfinished_ = generation.prompts.size() * generation.choices;
  reply->dispatcher_ = &dispatcher;
  reply->exchange_ = context.exchange;

  std::vector<Request> requests;
  for (const std::vector<TokenId>& prompt : generation.prompts) {
    reply->usage.prompt += std::ssize(prompt);
    for (int choice = 0; choice < generation.choices; ++choice) {
      Request& request = requests.emplace_back(generation.settings);
      request.prompt = prompt;
      // The first choice keeps the seed, so it equals the completion that `n: 1` would give.
      if (choice > 0) request.sampling.seed = mix_bits(request.sampling.seed) + choice;
    }
  }
  context.exchange->keep(reply->memory_.output());
  const auto ticket = dispatcher.submit(
      std::move(requests),
      [reply](size_t choice, const Event& event) { reply->receive(choice, event); });
  if (!ticket) {
    throw ApiError(error("the server has {} sequences running or waiting", dispatcher.capacity())
                       .cure("try again soon"),
                   "", 429, "rate_limit_exceeded");
  }
  context.exchange->on_end([&dispatcher, ticket] { dispatcher.cancel(*ticket); });
}

void Reply::receive(size_t choice, const Event& event) {
  if (unfinished_ == 0) return;
  if (event.finish == Finish::failed) {
    const bool is_ending = dispatcher_->failure() != nullptr;
    const ApiError failure(
        is_ending ? Error("the server is shutting down")
                  : error("the logits of {} are not finite, or no token fits the schema",
                          generation.model_name)
                        .cure("check the weights for infinite or NaN values"),
        "", is_ending ? 503 : 500);
    if (!is_ending) log::warning("{}", failure.what());
    return fail(failure);
  }
  if (event.token != kNoToken) ++usage.generated;
  if (event.finish != Finish::none && choice % generation.choices == 0)
    usage.cached += event.cached_tokens;
  try {
    memory_.add(event);
    on_event(choice, event);
  } catch (const OutOfRequestMemory& failure) {
    return fail(ApiError(failure));
  }
  if (event.finish != Finish::none && --unfinished_ == 0) on_end();
}

void Reply::fail(const ApiError& failure) {
  unfinished_ = 0;
  has_failed_ = true;
  is_streaming_ ? on_failure(failure) : exchange_->respond(failure.to_response(error_shape()));
}

void Reply::on_failure(const ApiError& failure) {
  send(failure.to_body(error_shape()));
  exchange_->stream("data: [DONE]\n\n", true);
}

void Reply::respond(std::string json_text) {
  memory_.release();
  exchange_->respond({200, "application/json", std::move(json_text)});
}

void Reply::send(const Json& data, std::string_view name, bool is_last) {
  is_streaming_ = true;
  const std::string label = name.empty() ? "" : fmt::format("event: {}\n", name);
  std::string text = fmt::format("{}data: {}\n\n", label, dump_json(data));
  // After a failure, sequences may still be running.
  if (is_last && !has_failed_) memory_.release();
  exchange_->stream(std::move(text), is_last);
}

Json Reply::envelope(const char* object) const {
  Json json;
  json["id"] = id;
  json["object"] = object;
  json["created"] = created;
  json["model"] = generation.model_name;
  return json;
}

Json Reply::usage_as_json() const {
  Json counts;
  counts["prompt_tokens"] = usage.prompt;
  counts["completion_tokens"] = usage.generated;
  counts["total_tokens"] = usage.prompt + usage.generated;
  counts["prompt_tokens_details"]["cached_tokens"] = usage.cached;
  counts["completion_tokens_details"]["reasoning_tokens"] = usage.reasoning;
  return counts;
}

void Reply::send_chunk(const char* object, Json choice) {
  Json chunk = envelope(object);
  chunk["choices"].push_back(std::move(choice));
  if (generation.streams_running_usage) chunk["usage"] = usage_as_json();
  send(chunk);
}

void Reply::finish_choices(const char* object, std::vector<std::string> choices) {
  if (generation.is_streamed) {
    if (generation.streams_usage) {
      Json chunk = envelope(object);
      chunk["choices"] = Json::array();
      chunk["usage"] = usage_as_json();
      send(chunk);
    }
    memory_.release();
    return exchange_->stream("data: [DONE]\n\n", true);
  }
  respond_with_list(object, "choices", std::move(choices));
}

void Reply::respond_with_list(const char* object, const char* key, std::vector<std::string> items) {
  std::string body = dump_json(envelope(object));
  body.pop_back();
  body += fmt::format(R"(,"{}":[)", key);
  const std::string end = fmt::format(R"(],"usage":{}}})", dump_json(usage_as_json()));
  size_t size = body.size() + end.size();
  for (const std::string& item : items) size += item.size() + 1;
  body.reserve(size);
  for (std::string& item : items) {
    if (&item != items.data()) body += ',';
    body += std::exchange(item, {});
  }
  body += end;
  respond(std::move(body));
}

std::string Reply::token_text(TokenId token) const {
  std::string bytes = bytes_of_token(generation.tokenizer(), token);
  if (utf8::find_invalid(bytes) == std::string::npos) return bytes;
  std::string text = "bytes:";
  for (const unsigned char byte : bytes) text += fmt::format("\\x{:02x}", byte);
  return text;
}

Json Reply::describe(const TokenLogprobs& logprobs) const {
  const auto one = [&](TokenId token, float logprob) {
    const std::string bytes = bytes_of_token(generation.tokenizer(), token);
    Json json;
    json["token"] = token_text(token);
    json["logprob"] = logprob;
    json["bytes"] = std::vector<std::uint8_t>(bytes.begin(), bytes.end());
    return json;
  };
  Json json = one(logprobs.token, logprobs.logprob);
  Json& top = json["top_logprobs"] = Json::array();
  for (const auto& [token, logprob] : logprobs.top) top.push_back(one(token, logprob));
  return json;
}

std::string Reply::new_call_id() const {
  return generation.format.syntax->has_short_ids ? new_id("", text::kShortCallIdLength)
                                                 : new_id("call_");
}

std::vector<text::OutputPiece> Reply::parse(text::OutputParser& parser, const Event& event) {
  const bool was_reasoning = parser.is_reasoning();
  if (event.shown) parser.mark_special(*event.shown);
  std::vector<text::OutputPiece> pieces = parser.push(event.text, event.finish != Finish::none);
  if (was_reasoning || parser.is_reasoning()) ++usage.reasoning;
  for (const text::OutputPiece& piece : pieces) {
    if (piece.kind == text::OutputPiece::Kind::call) memory_.add_tool_call();
  }
  return pieces;
}

}  // namespace kbit::server
