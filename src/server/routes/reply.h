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

/// Builds the response to one GenerationRequest from the engine's events, on the engine's thread.
class Reply {
 public:
  virtual ~Reply() = default;

  /// Submits the request's sequences to the engine, or throws an ApiError.
  static void start(const std::shared_ptr<Reply>& reply, RouteContext& context);

 protected:
  /// Throws if the request is invalid, or there is no memory for it.
  Reply(RouteContext& context, GenerationRequest given, std::string_view id_prefix,
        const OutputCosts& costs);

  /// `choice` counts through all choices of the first prompt, then those of the second, and so on.
  virtual void on_event(size_t choice, const Event& event) = 0;
  /// Called after the last event of the last choice.
  virtual void on_end() = 0;
  /// Reports a failure in a stream that has already begun.
  virtual void on_failure(const ApiError& failure);
  virtual ErrorShape error_shape() const { return ErrorShape::openai; }

  void respond(std::string json_text);
  /// Responds with OpenAI's envelope and the usage, and with `items`, each of which is the text of
  /// a JSON object, as the list `key`.
  void respond_with_list(const char* object, const char* key, std::vector<std::string> items);
  /// Sends one server-sent event. The Responses and Messages APIs give events a name.
  void send(const Json& data, std::string_view name = {}, bool is_last = false);

  // The next two serve Completions and Chat Completions, which have the same envelope.
  void send_chunk(const char* object, Json choice);
  /// Sends all `choices`, each of which is the text of a JSON object, or ends the stream.
  void finish_choices(const char* object, std::vector<std::string> choices);

  /// A token's text, with a partial character as OpenAI writes it: "bytes:\xe2\x80".
  std::string token_text(TokenId token) const;
  /// A token's log-probability entry, in the format of Chat Completions and Responses.
  Json describe(const TokenLogprobs& logprobs) const;
  /// A new tool call id. Mistral's templates require nine letters and digits.
  std::string new_call_id() const;
  /// Splits an event's text into reasoning, content and tool calls, and counts reasoning tokens.
  std::vector<text::OutputPiece> parse(text::OutputParser& parser, const Event& event);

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
  /// The number of unfinished choices, which is 0 after a failure.
  size_t unfinished_ = 0;
  bool is_streaming_ = false;
  bool has_failed_ = false;
};

}  // namespace kbit::server
