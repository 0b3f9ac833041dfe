#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/byte_range.h"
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
  enum class Stage { start, reasoning, answer_start, content, between_calls, name, arguments };

  void hold(std::string_view text);

  // Each `read_` function consumes `held_`, and returns whether it moved to another stage.
  bool read_start();
  bool read_answer_start();
  /// Sends the text before `marker`, without the white space at its end.
  bool read_text(OutputPiece::Kind kind, std::string_view marker, Stage next);
  bool read_between_calls();
  bool read_name();
  bool read_arguments();

  bool move_to(Stage stage, size_t used);
  void send(OutputPiece::Kind kind, size_t length);

  OutputFormat format_;
  // The markers, as `format_` spells them.
  std::string reasoning_opener_;
  std::string reasoning_closer_;
  /// The call opener, or empty if a call may not follow text.
  std::string opener_in_text_;
  /// The possible starts of an output that is a tool call.
  std::vector<std::string> call_starts_;
  Stage stage_;
  /// The text that is held back, with special tokens marked.
  std::string held_;
  size_t pushed_bytes_ = 0;
  /// The special tokens whose text has not all been pushed.
  std::vector<ByteRange> specials_;
  bool is_last_ = false;
  /// Whether white space is dropped until something else comes.
  bool is_trimming_;
  std::vector<OutputPiece> pieces_;

  // The scanner's state within the JSON arguments.
  int depth_ = 0;
  bool is_in_string_ = false;
  bool is_escaped_ = false;
};

}  // namespace kbit::text
