#pragma once

#include <memory>
#include <string>
#include <vector>

#include "server/routes/generation_request.h"
#include "server/routes/reply_memory.h"
#include "text/output/output_parser.h"

namespace kbit::server {

/// `prefix`, and then random letters and digits.
std::string new_id(std::string_view prefix, int length = 24);
/// Seconds since 1970.
std::int64_t unix_time();

/// The answer to one order, put together from the engine's events on the engine's thread.
class Reply {
 public:
  virtual ~Reply() = default;

  /// Hands the order to the engine, or throws an ApiError that says why not.
  static void start(const std::shared_ptr<Reply>& reply, RouteContext& context);

 protected:
  /// Throws if the order cannot be served, or there is no memory for it.
  Reply(RouteContext& context, GenerationRequest given, std::string_view id_prefix,
        const OutputCosts& costs);

  /// Choices are numbered through, prompt by prompt.
  virtual void on_event(size_t choice, const Event& event) = 0;
  /// After the last event of the last choice.
  virtual void on_end() = 0;
  /// For a stream that has begun.
  virtual void on_failure(const ApiError& failure);

  void respond(std::string json_text);
  /// One server-sent event, which has a name in the Responses API.
  void send(const Json& data, std::string_view name = {}, bool is_last = false);

  // For Completions and Chat Completions, whose answers and chunks have the same outside.
  void send_chunk(const char* object, Json choice);
  /// Sends all `choices`, each of which is the text of a JSON object, or ends the stream.
  void finish_choices(const char* object, std::vector<std::string> choices);

  /// A token's text, with a partial character as OpenAI writes it: "bytes:\xe2\x80".
  std::string token_text(TokenId token) const;
  /// As Chat Completions and Responses list a token.
  Json describe(const TokenLogprobs& logprobs) const;
  /// Mistral's templates want nine letters and digits.
  std::string new_call_id() const;
  /// Also counts the tokens of reasoning.
  std::vector<text::AnswerPiece> parse(text::AnswerParser& parser, const Event& event);

  struct Usage {
    std::int64_t prompt = 0;
    std::int64_t cached = 0;
    std::int64_t generated = 0;
    std::int64_t reasoning = 0;
  };

  const GenerationRequest generation;
  const std::string id;
  const std::int64_t created;
  Usage usage;

 private:
  void receive(size_t choice, const Event& event);
  void fail(const ApiError& failure);
  Json envelope(const char* object) const;
  Json usage_as_json() const;

  ReplyMemory memory_;
  const Dispatcher* dispatcher_ = nullptr;
  std::shared_ptr<Exchange> exchange_;
  /// Choices that have not ended. 0 after a failure.
  size_t unfinished_ = 0;
  bool is_streaming_ = false;
  bool has_failed_ = false;
};

}  // namespace kbit::server
