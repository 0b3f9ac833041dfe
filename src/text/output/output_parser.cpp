#include "text/output/output_parser.h"

#include <algorithm>
#include <utility>

namespace kbit::text {
namespace {

/// Returns the offset of the longest suffix of `text` that is a prefix of `marker`.
size_t start_of_partial(std::string_view text, std::string_view marker) {
  size_t at = text.size() - std::min(text.size(), marker.size());
  while (!marker.starts_with(text.substr(at))) ++at;
  return at;
}

}  // namespace

OutputParser::OutputParser(OutputFormat format)
    : format_(std::move(format)),
      reasoning_opener_(format_.spelled(kReasoningOpener)),
      reasoning_closer_(format_.spelled(kReasoningCloser)),
      stage_(format_.reasoning == Reasoning::begun ? Stage::reasoning : Stage::start),
      is_trimming_(format_.reasoning == Reasoning::begun) {
  if (format_.tools.empty()) return;
  const std::string opener = format_.spelled(format_.syntax->opener);
  if (format_.calls_may_follow_text) opener_in_text_ = opener;
  call_starts_ = opener.empty() ? format_.call_starts() : std::vector{opener};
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
    switch (stage_) {
      case Stage::start:
        has_moved = read_start();
        break;
      case Stage::reasoning:
        has_moved = read_text(OutputPiece::Kind::reasoning, reasoning_closer_, Stage::answer_start);
        is_trimming_ = has_moved;
        break;
      case Stage::answer_start:
        has_moved = read_answer_start();
        break;
      case Stage::content:
        has_moved = read_text(OutputPiece::Kind::content, opener_in_text_, Stage::between_calls);
        break;
      case Stage::between_calls:
        has_moved = read_between_calls();
        break;
      case Stage::name:
        has_moved = read_name();
        break;
      case Stage::arguments:
        has_moved = read_arguments();
        break;
    }
  }
  return std::exchange(pieces_, {});
}

bool OutputParser::move_to(Stage stage, size_t used) {
  held_.erase(0, used);
  stage_ = stage;
  return true;
}

void OutputParser::send(OutputPiece::Kind kind, size_t length) {
  std::string text = held_.substr(0, length);
  std::erase(text, static_cast<char>(kSpecialMark));
  if (!text.empty()) pieces_.push_back({kind, std::move(text)});
  held_.erase(0, length);
}

bool OutputParser::read_start() {
  if (format_.reasoning == Reasoning::none) return move_to(Stage::answer_start, 0);
  const size_t blanks = std::min(held_.find_first_not_of(kBlanks), held_.size());
  const std::string_view text = std::string_view(held_).substr(blanks);
  if (text.starts_with(reasoning_opener_)) {
    is_trimming_ = true;
    return move_to(Stage::reasoning, blanks + reasoning_opener_.size());
  }
  return (is_last_ || !reasoning_opener_.starts_with(text)) && move_to(Stage::answer_start, 0);
}

bool OutputParser::read_answer_start() {
  bool may_be_call = false;
  for (const std::string& start : call_starts_) {
    if (held_.starts_with(start)) {
      return format_.syntax->opener.empty()
                 ? move_to(Stage::name, format_.syntax->before_name.size())
                 : move_to(Stage::between_calls, start.size());
    }
    may_be_call = may_be_call || start.starts_with(held_);
  }
  return (is_last_ || !may_be_call) && move_to(Stage::content, 0);
}

bool OutputParser::read_text(OutputPiece::Kind kind, std::string_view marker, Stage next) {
  const size_t found = marker.empty() ? std::string::npos : held_.find(marker);
  if (found == std::string::npos && (is_last_ || marker.empty())) {
    send(kind, held_.size());
    return false;
  }
  const size_t end = found != std::string::npos ? found : start_of_partial(held_, marker);
  const size_t length = std::string_view(held_).substr(0, end).find_last_not_of(kBlanks) + 1;
  send(kind, length);
  return found != std::string::npos && move_to(next, found - length + marker.size());
}

bool OutputParser::read_between_calls() {
  const std::string_view before = format_.syntax->before_name;
  const size_t found = before.empty() ? std::string::npos : held_.find(before);
  return found != std::string::npos && move_to(Stage::name, found + before.size());
}

bool OutputParser::read_name() {
  const std::string_view after = format_.syntax->after_name;
  const size_t found = held_.find(after);
  if (found == std::string::npos) return false;
  std::string name = held_.substr(0, found);
  if (std::ranges::count(format_.tools, name) == 0) return move_to(Stage::content, 0);
  pieces_.push_back({OutputPiece::Kind::call, std::move(name)});
  return move_to(Stage::arguments, found + after.size());
}

bool OutputParser::read_arguments() {
  for (size_t i = 0; i < held_.size(); ++i) {
    const char byte = held_[i];
    if (std::exchange(is_escaped_, false)) continue;
    is_escaped_ = is_in_string_ && byte == '\\';
    if (byte == '"') is_in_string_ = !is_in_string_;
    if (is_in_string_) continue;
    if (byte == '{') ++depth_;
    if (byte == '}' && --depth_ == 0) {
      send(OutputPiece::Kind::arguments, i + 1);
      return move_to(Stage::between_calls, 0);
    }
  }
  send(OutputPiece::Kind::arguments, held_.size());
  return false;
}

}  // namespace kbit::text
