#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/byte_range.h"
#include "text/output/argument_reader.h"
#include "text/output/call_pattern.h"
#include "text/output/output_format.h"

namespace kbit::text {

struct OutputPiece {
  enum class Kind {
    reasoning,
    content,
    /// The start of a tool call. The text is the whole name of one of the format's tools.
    call,
    /// A further piece of the last call's JSON arguments.
    arguments,
  };

  Kind kind;
  std::string text;
};

/// Splits streamed output into reasoning, content and tool calls. The result does not depend on how
/// the text is chunked, and no piece ends inside a character if no input does.
class OutputParser {
 public:
  explicit OutputParser(OutputFormat format);

  /// Declares that `range` of the output is a special token. Call it before pushing that text.
  void mark_special(ByteRange range);
  /// Text that could still become a marker is held back, until `is_last`.
  std::vector<OutputPiece> push(std::string_view text, bool is_last = false);
  bool is_reasoning() const { return stage_ == Stage::reasoning; }

 private:
  enum class Stage {
    start,
    between_messages,
    message_start,
    reasoning,
    answer_start,
    content,
    first_call,
    unopened_call,
    late_named_call,
    arguments,
    tail,
    next_call,
    /// Text resumes after a call.
    later_content,
    done,
  };

  /// A pattern that ends reasoning or content. It starts with fixed text.
  struct Marker {
    std::string pattern;
    Stage next;
    /// How many bytes of a match are consumed, at most.
    size_t used = std::string::npos;
  };

  void describe_calls();

  void hold(std::string_view text);

  // Each `read_` function consumes `held_`, and returns whether it moved to another stage.
  bool read_next();
  bool read_start();
  bool read_between_messages();
  bool read_message_start();
  bool read_answer_start();
  /// Sends the text before the first of `markers`, without the white space at its end.
  bool read_text(OutputPiece::Kind kind, std::span<const Marker> markers);
  /// Reads one of `heads`, or moves to `otherwise` if something else comes.
  bool read_call(std::span<const std::string> heads, Stage otherwise);
  bool read_late_named_call();
  bool read_arguments();
  bool read_tail();
  bool read_next_call();

  bool begin_call(const PatternMatch& head);
  bool begin_message(OutputPiece::Kind kind, size_t used);
  bool move_to(Stage stage, size_t used);
  void send(OutputPiece::Kind kind, std::string text);

  OutputFormat format_;
  // The markers and patterns, as `format_` spells them.
  std::string reasoning_opener_;
  std::string call_opener_;
  std::vector<Marker> reasoning_ends_;
  std::vector<Marker> content_ends_;
  /// The heads that need no opener, those that follow it, and those that follow a call's tail. Each
  /// includes any bracket or separator before it.
  std::vector<std::string> unopened_heads_;
  std::vector<std::string> first_heads_;
  std::vector<std::string> later_heads_;
  std::vector<std::string> tails_;
  /// Each separator, followed by each nameless head.
  std::vector<std::string> later_nameless_heads_;
  Stage stage_ = Stage::start;
  /// The text that is held back, with special tokens marked.
  std::string held_;
  size_t pushed_bytes_ = 0;
  /// The special tokens whose text has not all been pushed.
  std::vector<ByteRange> specials_;
  bool is_last_ = false;
  /// Whether white space is dropped until something else comes.
  bool is_trimming_ = false;
  bool has_sent_reasoning_ = false;
  bool has_sent_content_ = false;
  /// Whether a line break separates the next content from what was sent before.
  bool is_content_interrupted_ = false;
  bool has_called_ = false;
  std::optional<ArgumentReader> arguments_;
  std::vector<OutputPiece> pieces_;
};

struct ToolCall {
  std::string name;
  /// The text of a JSON object.
  std::string arguments;
};

/// Returns the whole calls in a finished text, wherever the first one starts. Markers count
/// whether or not they were special tokens.
std::vector<ToolCall> find_tool_calls(const ToolSyntax& syntax, std::string_view text,
                                      std::string_view tool = kAnyTool);

}  // namespace kbit::text
