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
    /// Starts a call. The text is the whole name of one of the format's tools.
    call,
    /// More of the last call's JSON.
    arguments,
  };

  Kind kind;
  std::string text;
};

/// Splits an answer into reasoning, content and tool calls as it is generated. The result does not
/// depend on how the text is cut, and no piece ends inside a character if no input does.
class OutputParser {
 public:
  explicit OutputParser(OutputFormat format);

  /// Says that this part of the whole text is a special token, before any of that part is pushed.
  void mark_special(ByteRange range);
  /// What may yet become a marker is held back, until `is_last`.
  std::vector<OutputPiece> push(std::string_view text, bool is_last = false);
  bool is_reasoning() const { return stage_ == Stage::reasoning; }

 private:
  enum class Stage { start, reasoning, answer_start, content, between_calls, name, arguments };

  void hold(std::string_view text);

  // Each reads from `held_`, and returns whether it has moved on to another stage.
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
  /// Empty unless a call may follow text.
  std::string opener_in_text_;
  /// What an answer that is a call starts with.
  std::vector<std::string> call_starts_;
  Stage stage_;
  /// With the marks of special tokens.
  std::string held_;
  size_t pushed_bytes_ = 0;
  /// The special tokens whose text has not all been pushed.
  std::vector<ByteRange> specials_;
  bool is_last_ = false;
  /// Whether white space is dropped until something else comes.
  bool is_trimming_;
  std::vector<OutputPiece> pieces_;

  // The place in the arguments' JSON.
  int depth_ = 0;
  bool is_in_string_ = false;
  bool is_escaped_ = false;
};

}  // namespace kbit::text
