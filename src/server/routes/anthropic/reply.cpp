#include "server/routes/anthropic/reply.h"

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "server/routes/anthropic/signature.h"
#include "server/routes/reply.h"

namespace kbit::server::anthropic {
namespace {

/// A stream is `message_start`; for each block `content_block_start`, any number of
/// `content_block_delta` and `content_block_stop`; then `message_delta` and `message_stop`.
class MessageReply final : public Reply {
 public:
  MessageReply(RouteContext& context, GenerationRequest given, bool omits_thinking)
      : Reply(context, std::move(given), "msg_", {.text = 10, .logprob = 0}),
        parser_(generation.format),
        omits_thinking_(omits_thinking) {}

 private:
  using Kind = text::OutputPiece::Kind;

  ErrorShape error_shape() const override { return ErrorShape::anthropic; }

  void on_event(size_t /*choice*/, const Event& event) override {
    if (!std::exchange(has_begun_, true) && generation.is_streamed) {
      Json start = message(event.cached_tokens, 0);
      start["content"] = Json::array();
      emit("message_start", {{"message", std::move(start)}});
    }
    for (const text::OutputPiece& piece : parse(parser_, event)) {
      if (piece.kind == Kind::call) {
        open(Kind::arguments, piece.text);
        continue;
      }
      if (kind_ != piece.kind) open(piece.kind);
      add(piece.text);
    }
    if (event.finish == Finish::none) return;
    close();
    stop_reason_ = reason_for(event);
    if (event.stop_string) stop_sequence_ = generation.settings.stop[*event.stop_string];
  }

  const char* reason_for(const Event& event) const {
    if (event.stop_string) return "stop_sequence";
    if (event.finish == Finish::stop) return is_last_call_whole_ ? "tool_use" : "end_turn";
    return usage.generated < generation.settings.max_tokens ? "model_context_window_exceeded"
                                                            : "max_tokens";
  }

  void on_end() override {
    Json whole = message(usage.cached, usage.generated);
    whole["usage"]["output_tokens_details"]["thinking_tokens"] = usage.reasoning;
    if (!generation.is_streamed) {
      std::string body = dump_json(whole);
      body.pop_back();
      return respond(fmt::format(R"({},"content":[{}]}})", body, blocks_));
    }
    emit("message_delta",
         {{"delta", {{"stop_reason", stop_reason_}, {"stop_sequence", stop_sequence_}}},
          {"usage", whole["usage"]}});
    emit("message_stop", Json::object(), true);
  }

  void on_failure(const ApiError& failure) override {
    send(failure.to_body(error_shape()), "error", true);
  }

  /// The message without its content. Anthropic's `input_tokens` excludes the cached ones.
  Json message(std::int64_t cached, std::int64_t generated) const {
    return {{"id", id},
            {"type", "message"},
            {"role", "assistant"},
            {"model", generation.model_name},
            {"stop_reason", stop_reason_},
            {"stop_sequence", stop_sequence_},
            {"usage",
             {{"input_tokens", usage.prompt - cached},
              {"cache_creation_input_tokens", 0},
              {"cache_read_input_tokens", cached},
              {"output_tokens", generated}}}};
  }

  /// Starts the next content block. `name` is the tool's, for a call.
  void open(Kind kind, const std::string& name = {}) {
    close();
    kind_ = kind;
    if (kind == Kind::arguments) {
      block_ = {
          {"type", "tool_use"}, {"id", new_call_id()}, {"name", name}, {"input", Json::object()}};
    } else if (kind == Kind::reasoning) {
      block_ = {{"type", "thinking"}, {"thinking", ""}, {"signature", ""}};
    } else {
      block_ = {{"type", "text"}, {"text", ""}};
    }
    emit("content_block_start", {{"index", index_}, {"content_block", block_}});
  }

  void add(const std::string& piece) {
    constexpr int kPiecesPerPing = 16;
    text_ += piece;
    if (kind_ == Kind::arguments) return emit_delta("input_json_delta", "partial_json", piece);
    if (kind_ == Kind::content) return emit_delta("text_delta", "text", piece);
    if (!omits_thinking_) return emit_delta("thinking_delta", "thinking", piece);
    // Clients and proxies give up on a stream that stays silent.
    if (omitted_pieces_++ % kPiecesPerPing == 0) emit("ping", Json::object());
  }

  void close() {
    if (!kind_) return;
    if (kind_ == Kind::arguments) {
      is_last_call_whole_ = text_.starts_with('{') && Json::accept(text_);
    } else if (kind_ == Kind::reasoning) {
      const std::string signature = signature_of(omits_thinking_ ? text_ : "");
      emit_delta("signature_delta", "signature", signature);
      block_["signature"] = signature;
      if (!omits_thinking_) block_["thinking"] = std::move(text_);
    } else {
      block_["text"] = std::move(text_);
    }
    if (!generation.is_streamed) blocks_ += (index_ > 0 ? "," : "") + block_as_text();
    emit("content_block_stop", {{"index", index_++}});
    kind_.reset();
    text_.clear();
  }

  /// A call's input is inserted as the model wrote it, since it may be nested without limit. The
  /// input of a call that was cut short stays empty.
  std::string block_as_text() const {
    constexpr std::string_view kEmptyInput = "{}}";
    std::string json = dump_json(block_);
    if (kind_ == Kind::arguments && is_last_call_whole_)
      json.replace(json.size() - kEmptyInput.size(), 2, text_);
    return json;
  }

  void emit_delta(const char* type, const char* key, const std::string& value) {
    if (!generation.is_streamed) return;
    emit("content_block_delta", {{"index", index_}, {"delta", {{"type", type}, {key, value}}}});
  }

  void emit(const char* type, const Json& members, bool is_last = false) {
    if (!generation.is_streamed) return;
    Json event{{"type", type}};
    event.update(members);
    send(event, type, is_last);
  }

  text::OutputParser parser_;
  const bool omits_thinking_;
  bool has_begun_ = false;
  bool is_last_call_whole_ = false;
  int omitted_pieces_ = 0;
  Json stop_reason_;
  Json stop_sequence_;
  /// Without streaming, the finished blocks as JSON text.
  std::string blocks_;

  // The open block.
  int index_ = 0;
  std::optional<Kind> kind_;
  Json block_;
  std::string text_;
};

}  // namespace

void start_reply(RouteContext& context, GenerationRequest generation, bool omits_thinking) {
  Reply::start(std::make_shared<MessageReply>(context, std::move(generation), omits_thinking),
               context);
}

}  // namespace kbit::server::anthropic
