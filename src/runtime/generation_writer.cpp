#include "runtime/generation_writer.h"

#include <string>
#include <utility>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "text/tokenizer/detokenizer.h"

namespace kbit {
namespace {

text::OutputFormat without_tools(text::OutputFormat format) {
  format.tools.clear();
  return format;
}

}  // namespace

GenerationWriter::GenerationWriter(const Request& request, const text::OutputFormat& format)
    : result{.prompt_ids = request.prompt},
      tokenizer_(request.tokenizer.get()),
      text_parser_(without_tools(format)) {
  if (!format.tools.empty()) call_parser_.emplace(format);
}

std::string_view GenerationWriter::add(const Event& event, double seconds) {
  if (result.ids.empty()) result.prefill_seconds = seconds;
  result.decode_seconds = seconds - result.prefill_seconds;
  result.draft_tokens += event.draft_tokens;
  result.accepted_tokens += event.accepted_tokens;
  if (event.token != kNoToken) result.ids.push_back(event.token);
  result.finish_reason = event.finish == Finish::stop ? "stop" : "length";
  if (event.logprobs) {
    result.logprobs.push_back(describe(event.logprobs->token, event.logprobs->logprob));
    for (const auto& [id, logprob] : event.logprobs->top)
      result.logprobs.back().top_logprobs.push_back(describe(id, logprob));
  }
  if (call_parser_) add_calls(event);

  const size_t before = result.text.size();
  if (event.shown) text_parser_.mark_special(*event.shown);
  for (const text::OutputPiece& piece :
       text_parser_.push(event.text, event.finish != Finish::none)) {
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

void GenerationWriter::add_calls(const Event& event) {
  const bool is_last = event.finish != Finish::none;
  std::vector<Generation::ToolCall>& calls = result.tool_calls;
  if (event.shown) call_parser_->mark_special(*event.shown);
  for (const text::OutputPiece& piece : call_parser_->push(event.text, is_last)) {
    if (piece.kind == text::OutputPiece::Kind::call) calls.push_back({.name = piece.text});
    if (piece.kind == text::OutputPiece::Kind::arguments) calls.back().arguments += piece.text;
  }
  // A stop string or the token limit may have cut the last call short.
  if (is_last && !calls.empty() && !Json::accept(calls.back().arguments)) calls.pop_back();
}

Generation::Logprob GenerationWriter::describe(TokenId id, float logprob) const {
  const std::string_view spelling = tokenizer_->spelling(id);
  return {.id = id,
          .bytes = tokenizer_->is_special(id)
                       ? std::string(spelling)
                       : text::token_bytes(tokenizer_->detokenizer_rules(), spelling),
          .logprob = logprob};
}

}  // namespace kbit
