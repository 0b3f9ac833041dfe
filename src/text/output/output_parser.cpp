#include "text/output/output_parser.h"

#include <algorithm>
#include <utility>

#include <nlohmann/json.hpp>

namespace kbit::text {

OutputParser::OutputParser(OutputFormat format)
    : format_(std::move(format)),
      reasoning_opener_(format_.spelled(format_.reasoning_syntax->opener)),
      reasoning_closer_(format_.spelled(format_.reasoning_syntax->closer)) {
  if (format_.has_channels()) stage_ = Stage::between_messages;
  if (format_.reasoning == Reasoning::begun) begin_message(OutputPiece::Kind::reasoning, 0);
  if (!format_.tools.empty()) {
    call_opener_ = format_.spelled(format_.syntax->opener);
    for (const std::string_view head : format_.syntax->heads)
      call_heads_.push_back(format_.spelled(head));
  }
  if (format_.calls_may_follow_text)
    content_closer_ =
        call_opener_.empty() && format_.has_channels() ? reasoning_closer_ : call_opener_;
}

void OutputParser::mark_special(ByteRange range) {
  specials_.push_back(range);
}

void OutputParser::hold(std::string_view text) {
  constexpr auto kMark = static_cast<char>(kSpecialMark);
  for (const char byte : text) {
    if (!specials_.empty() && specials_.front().begin == pushed_bytes_) held_ += kMark;
    held_ += byte;
    ++pushed_bytes_;
    if (specials_.empty() || specials_.front().end != pushed_bytes_) continue;
    held_ += kMark;
    specials_.erase(specials_.begin());
  }
}

std::vector<OutputPiece> OutputParser::push(std::string_view text, bool is_last) {
  hold(text);
  is_last_ = is_last;
  for (bool has_moved = true; has_moved;) {
    if (is_trimming_) held_.erase(0, held_.find_first_not_of(kBlanks));
    if (held_.empty()) break;
    is_trimming_ = false;
    has_moved = read_next();
  }
  return std::exchange(pieces_, {});
}

bool OutputParser::read_next() {
  switch (stage_) {
    case Stage::start:
      return read_start();
    case Stage::between_messages:
      return read_between_messages();
    case Stage::message_start:
      return read_message_start();
    case Stage::reasoning:
      is_trimming_ =
          read_text(OutputPiece::Kind::reasoning, reasoning_closer_,
                    format_.has_channels() ? Stage::between_messages : Stage::answer_start);
      return is_trimming_;
    case Stage::answer_start:
      return read_answer_start();
    case Stage::content:
      return read_text(OutputPiece::Kind::content, content_closer_,
                       call_opener_.empty() ? Stage::between_messages : Stage::first_call);
    case Stage::first_call:
      return read_call(format_.spelled(format_.syntax->bracket), Stage::content);
    case Stage::arguments:
      return read_arguments();
    case Stage::next_call:
      return read_call(
          format_.spelled(format_.syntax->tail) + format_.spelled(format_.syntax->separator),
          Stage::done);
    case Stage::done:
      held_.clear();
      break;
  }
  return false;
}

bool OutputParser::move_to(Stage stage, size_t used) {
  held_.erase(0, used);
  stage_ = stage;
  return true;
}

void OutputParser::send(OutputPiece::Kind kind, std::string text) {
  std::erase(text, static_cast<char>(kSpecialMark));
  if (text.empty()) return;
  if (kind == OutputPiece::Kind::reasoning) has_sent_reasoning_ = true;
  if (kind == OutputPiece::Kind::content) has_sent_content_ = true;
  pieces_.push_back({kind, std::move(text)});
}

bool OutputParser::begin_message(OutputPiece::Kind kind, size_t used) {
  const bool is_thought = kind == OutputPiece::Kind::reasoning;
  if (is_thought ? has_sent_reasoning_ : has_sent_content_) send(kind, "\n");
  is_trimming_ = is_thought;
  if (is_thought) return move_to(Stage::reasoning, used);
  return move_to(call_opener_.empty() ? Stage::content : Stage::answer_start, used);
}

bool OutputParser::read_start() {
  if (format_.reasoning == Reasoning::none) return move_to(Stage::answer_start, 0);
  const size_t blanks = std::min(held_.find_first_not_of(kBlanks), held_.size());
  const std::string_view text = std::string_view(held_).substr(blanks);
  if (text.starts_with(reasoning_opener_))
    return begin_message(OutputPiece::Kind::reasoning, blanks + reasoning_opener_.size());
  return (is_last_ || !reasoning_opener_.starts_with(text)) && move_to(Stage::answer_start, 0);
}

bool OutputParser::read_between_messages() {
  const PatternMatch match =
      match_pattern(format_.spelled(format_.reasoning_syntax->next_message), held_);
  return !match.is_partial() && move_to(Stage::message_start, match.length);
}

bool OutputParser::read_message_start() {
  // A call comes first, since a tool may have the name of a channel.
  const PatternMatch call = call_opener_.empty() ? match_call("") : PatternMatch();
  if (call.kind != PatternMatch::Kind::none) return call.is_whole() && begin_call(call);
  const ReasoningSyntax& syntax = *format_.reasoning_syntax;
  std::vector<std::string_view> openers = syntax.answer_openers;
  openers.push_back(syntax.opener);
  if (!syntax.preamble_opener.empty()) openers.push_back(syntax.preamble_opener);
  for (const std::string_view opener : openers) {
    const PatternMatch match = match_pattern(format_.spelled(opener), held_);
    if (match.kind == PatternMatch::Kind::none) continue;
    const auto kind =
        opener == syntax.opener ? OutputPiece::Kind::reasoning : OutputPiece::Kind::content;
    return match.is_whole() && begin_message(kind, match.length);
  }
  return begin_message(OutputPiece::Kind::content, 0);
}

bool OutputParser::read_answer_start() {
  const PatternMatch match =
      call_opener_.empty() ? match_call("")
                           : match_pattern(std::string(kBlanksPlaceholder) + call_opener_, held_);
  if (match.is_whole())
    return call_opener_.empty() ? begin_call(match) : move_to(Stage::first_call, match.length);
  return (is_last_ || !match.is_partial()) && move_to(Stage::content, 0);
}

bool OutputParser::read_text(OutputPiece::Kind kind, std::string_view marker, Stage next) {
  const size_t found = marker.empty() ? std::string::npos : held_.find(marker);
  if (found == std::string::npos && (is_last_ || marker.empty())) {
    send(kind, std::exchange(held_, {}));
    return false;
  }
  const size_t end = found != std::string::npos ? found : start_of_partial(held_, marker);
  const size_t length = std::string_view(held_).substr(0, end).find_last_not_of(kBlanks) + 1;
  send(kind, held_.substr(0, length));
  if (found != std::string::npos) return move_to(next, found + marker.size());
  held_.erase(0, length);
  return false;
}

PatternMatch OutputParser::match_call(const std::string& lead) const {
  PatternMatch best;
  for (const std::string& head : call_heads_) {
    const PatternMatch match = match_pattern(lead + head, held_, format_.tools);
    if (match.kind > best.kind) best = match;
  }
  return best;
}

bool OutputParser::read_call(const std::string& lead, Stage otherwise) {
  const PatternMatch match = match_call(lead);
  if (match.is_partial()) return false;
  return match.is_whole() ? begin_call(match) : move_to(otherwise, 0);
}

bool OutputParser::begin_call(const PatternMatch& head) {
  const ParameterTypes* types = nullptr;
  if (format_.tool_types) {
    const auto found = format_.tool_types->find(head.name);
    if (found != format_.tool_types->end()) types = &found->second;
  }
  arguments_.emplace(format_.spelled_arguments(), types);
  send(OutputPiece::Kind::call, std::string(head.name));
  return move_to(Stage::arguments, head.length);
}

bool OutputParser::read_arguments() {
  std::string_view rest = held_;
  send(OutputPiece::Kind::arguments, arguments_->read(rest));
  held_.erase(0, held_.size() - rest.size());
  return arguments_->is_done() &&
         move_to(format_.syntax->separator.empty() ? Stage::done : Stage::next_call, 0);
}

std::vector<ToolCall> find_tool_calls(const ToolSyntax& syntax, std::string_view text,
                                      std::string_view tool) {
  const OutputFormat format{.tools = {std::string(tool)}, .syntax = &syntax};
  const auto is_head = [&](std::string_view head) {
    return match_pattern(head, text, format.tools).is_whole();
  };
  std::vector<ToolCall> calls;
  for (; !text.empty() && calls.empty(); text.remove_prefix(1)) {
    const bool may_start = syntax.opener.empty() ? std::ranges::any_of(syntax.heads, is_head)
                                                 : text.starts_with(syntax.opener);
    if (!may_start) continue;
    for (const OutputPiece& piece : OutputParser(format).push(text, true)) {
      if (piece.kind == OutputPiece::Kind::call) calls.push_back({piece.text});
      if (piece.kind == OutputPiece::Kind::arguments) calls.back().arguments += piece.text;
    }
    std::erase_if(calls, [](const ToolCall& call) {
      return !call.arguments.starts_with('{') || !Json::accept(call.arguments);
    });
  }
  return calls;
}

}  // namespace kbit::text
