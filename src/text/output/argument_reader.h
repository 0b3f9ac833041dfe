#pragma once

#include <string>
#include <string_view>

#include "text/output/parameter_types.h"
#include "text/output/tool_syntax.h"

namespace kbit::text {

/// Translates the arguments of one call into a JSON object, as they are streamed. It expects text
/// that the grammar accepts, and stops at any that it cannot follow.
class ArgumentReader {
 public:
  /// `types` may be null, and must outlive the reader otherwise.
  ArgumentReader(ArgumentSyntax syntax, const ParameterTypes* types);

  /// Consumes the start of `text` as far as its meaning is certain, and returns its JSON.
  std::string read(std::string_view& text);
  bool is_done() const { return stage_ == Stage::done; }

 private:
  enum class Stage { json, between_parameters, key, bare_value, literal, string, done };

  // Each `read_` function consumes `text_`, and returns false if it needs more.
  bool read_next();
  bool read_json();
  bool read_between_parameters();
  bool read_key();
  bool read_bare_value();
  bool read_literal();
  bool read_word();
  bool read_string();

  bool move_to(Stage stage, size_t used);
  bool end_value(size_t used);

  ArgumentSyntax syntax_;
  const ParameterTypes* types_;
  Stage stage_;
  std::string_view text_;
  std::string json_;

  bool has_parameters_ = false;
  /// The opening brackets of the arrays and objects that enclose the text.
  std::string brackets_;
  /// What ends the current string. It is empty outside of strings.
  std::string quote_;
  bool is_escaped_ = false;
  /// The types that the current bare value may have, and its text while that could be JSON.
  unsigned value_types_ = 0;
  std::string value_;
};

}  // namespace kbit::text
