#include "text/output/output_parser.h"

#include <algorithm>
#include <utility>

#include <nlohmann/json.hpp>

#include "text/output/late_name.h"

namespace kbit::text {

OutputParser::OutputParser(OutputFormat format)
    : format_(std::move(format)),
      reasoning_opener_(format_.spelled(format_.reasoning_syntax->opener)) {
  if (format_.has_channels()) stage_ = Stage::between_messages;
  if (format_.reasoning == Reasoning::begun) begin_message(OutputPiece::Kind::reasoning, 0);
  reasoning_ends_.push_back(
      {format_.spelled(format_.reasoning_syntax->closer),
       format_.has_channels() ? Stage::between_messages : Stage::answer_start});
  if (!format_.tools.empty()) describe_calls();
  if (format_.calls_may_follow_text && format_.has_channels() && call_opener_.empty())
    content_ends_ = {reasoning_ends_[0]};
}

void OutputParser::describe_calls() {
  const ToolSyntax& syntax = *format_.syntax;
  const CallVariants& variants = syntax.variants;
  call_opener_ = format_.spelled(syntax.opener);
  const std::string bracket = format_.spelled(syntax.bracket);
  for (const std::string_view own : syntax.all_heads()) {
    const std::string head = format_.spelled(own);
    first_heads_.push_back(bracket + head);
    if (!syntax.separator.empty()) later_heads_.push_back(format_.spelled(syntax.separator) + head);
    for (const std::string_view separator : variants.separators)
      later_heads_.push_back(format_.spelled(separator) + head);
    if (format_.calls_may_end_reasoning()) {
      reasoning_ends_.push_back({call_opener_ + bracket + std::string(before_name(head)),
                                 Stage::first_call, call_opener_.size()});
    }
  }
  tails_.push_back(format_.spelled(syntax.tail));
  for (const std::string_view tail : variants.tails) tails_.push_back(format_.spelled(tail));
  if (call_opener_.empty()) unopened_heads_ = first_heads_;
  if (!format_.calls_may_follow_text) return;

  if (!call_opener_.empty()) content_ends_.push_back({call_opener_, Stage::first_call});
  for (const std::string_view head : variants.unopened_heads) {
    unopened_heads_.push_back(format_.spelled(head));
    if (variants.unopened_heads_follow_text)
      content_ends_.push_back({unopened_heads_.back(), Stage::unopened_call, 0});
  }
  if (format_.non_strict_tools.empty()) return;
  for (const std::string_view head : variants.nameless_heads) {
    content_ends_.push_back({std::string(head), Stage::late_named_call, 0});
    for (const std::string_view separator : variants.separators)
      later_nameless_heads_.push_back(std::string(separator).append(head));
  }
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
          read_text(OutputPiece::Kind::reasoning, reasoning_ends_) && stage_ != Stage::first_call;
      return stage_ != Stage::reasoning;
    case Stage::answer_start:
      return read_answer_start();
    case Stage::content:
      return read_text(OutputPiece::Kind::content, content_ends_);
    case Stage::first_call:
      return read_call(first_heads_, Stage::content);
    case Stage::unopened_call:
      return read_call(unopened_heads_, Stage::done);
    case Stage::late_named_call:
      return read_late_named_call();
    case Stage::arguments:
      return read_arguments();
    case Stage::tail:
      return read_tail();
    case Stage::next_call:
      return read_next_call();
    case Stage::later_content:
      is_trimming_ = true;
      is_content_interrupted_ = has_sent_content_;
      return move_to(Stage::content, 0);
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
  if (kind == OutputPiece::Kind::content) {
    has_sent_content_ = true;
    if (std::exchange(is_content_interrupted_, false)) text.insert(0, "\n");
  }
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
  const PatternMatch call =
      call_opener_.empty() ? match_longest(first_heads_, held_, format_.tools) : PatternMatch();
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
  const PatternMatch head = match_longest(unopened_heads_, held_, format_.tools);
  if (head.is_whole()) return begin_call(head);
  const PatternMatch opener =
      call_opener_.empty() ? PatternMatch()
                           : match_pattern(std::string(kBlanksPlaceholder) + call_opener_, held_);
  if (opener.is_whole()) return move_to(Stage::first_call, opener.length);
  return (is_last_ || (!head.is_partial() && !opener.is_partial())) && move_to(Stage::content, 0);
}

bool OutputParser::read_text(OutputPiece::Kind kind, std::span<const Marker> markers) {
  const std::string_view text = held_;
  const auto send_trimmed = [&](size_t end) {
    const size_t length = text.substr(0, end).find_last_not_of(kBlanks) + 1;
    send(kind, held_.substr(0, length));
    return length;
  };
  size_t at = 0;
  for (bool is_undecided = false; at < text.size(); ++at) {
    for (const Marker& marker : markers) {
      if (marker.pattern[0] != text[at]) continue;
      PatternMatch match = match_pattern(marker.pattern, text.substr(at), format_.tools);
      if (match.is_whole() && marker.next == Stage::late_named_call)
        match = match_late_named_call(format_, text.substr(at)).match;
      is_undecided = is_undecided || (match.is_partial() && !is_last_);
      if (!match.is_whole()) continue;
      send_trimmed(at);
      return move_to(marker.next, at + std::min(match.length, marker.used));
    }
    if (is_undecided) break;
  }
  if (is_last_ || markers.empty()) {
    send(kind, std::exchange(held_, {}));
  } else {
    held_.erase(0, send_trimmed(at));
  }
  return false;
}

bool OutputParser::read_call(std::span<const std::string> heads, Stage otherwise) {
  const PatternMatch match = match_longest(heads, held_, format_.tools);
  if (match.is_partial()) return false;
  return match.is_whole() ? begin_call(match) : move_to(otherwise, 0);
}

bool OutputParser::begin_call(const PatternMatch& head) {
  const ParameterTypes* types = nullptr;
  if (format_.tool_types) {
    const auto found = format_.tool_types->find(head.name);
    if (found != format_.tool_types->end()) types = &found->second;
  }
  // A model that calls a tool while it reasons may close the reasoning afterwards.
  if (!std::exchange(has_called_, true) && format_.calls_may_end_reasoning())
    content_ends_.push_back({reasoning_ends_[0].pattern, Stage::later_content});
  arguments_.emplace(format_.spelled_arguments(), types);
  send(OutputPiece::Kind::call, std::string(head.name));
  return move_to(Stage::arguments, head.length);
}

bool OutputParser::read_late_named_call() {
  const auto [match, arguments] = match_late_named_call(format_, held_);
  std::string json(arguments);
  begin_call(match);
  send(OutputPiece::Kind::arguments, std::move(json));
  return move_to(Stage::tail, 0);
}

bool OutputParser::read_arguments() {
  std::string_view rest = held_;
  send(OutputPiece::Kind::arguments, arguments_->read(rest));
  held_.erase(0, held_.size() - rest.size());
  return arguments_->is_done() && move_to(Stage::tail, 0);
}

bool OutputParser::read_tail() {
  const PatternMatch tail = match_longest(tails_, held_);
  return !tail.is_partial() &&
         move_to(tail.is_whole() ? Stage::next_call : Stage::done, tail.length);
}

bool OutputParser::read_next_call() {
  const PatternMatch head = match_longest(later_heads_, held_, format_.tools);
  if (head.kind != PatternMatch::Kind::none) return head.is_whole() && begin_call(head);
  const PatternMatch nameless = match_longest(later_nameless_heads_, held_);
  if (nameless.kind != PatternMatch::Kind::none)
    return nameless.is_whole() && move_to(Stage::later_content, held_.find('{'));
  const PatternMatch closer = match_pattern(format_.spelled(format_.syntax->closer), held_);
  if (closer.is_partial()) return false;
  const bool resumes = closer.is_whole() && format_.syntax->variants.text_may_follow;
  return move_to(resumes ? Stage::later_content : Stage::done, closer.length);
}

std::vector<ToolCall> find_tool_calls(const ToolSyntax& syntax, std::string_view text,
                                      std::string_view tool) {
  const OutputFormat format{
      .tools = {std::string(tool)}, .non_strict_tools = {std::string(tool)}, .syntax = &syntax};
  const auto is_head = [&](std::string_view head) {
    return match_pattern(head, text, format.tools).is_whole();
  };
  std::vector<ToolCall> calls;
  for (; !text.empty() && calls.empty(); text.remove_prefix(1)) {
    const bool is_opened = syntax.opener.empty() ? std::ranges::any_of(syntax.heads, is_head)
                                                 : text.starts_with(syntax.opener);
    const bool is_unopened = syntax.variants.unopened_heads_follow_text &&
                             std::ranges::any_of(syntax.variants.unopened_heads, is_head);
    if (!is_opened && !is_unopened && !match_late_named_call(format, text).match.is_whole())
      continue;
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
