// How a model writes tool calls. One description drives detection, the parser and the grammar.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace kbit::text {

class ChatFormat;

/// The arguments of a call. Unless they are one JSON object, they are a list of parameters with
/// `separator` between them, each written as `before_key KEY after_key VALUE after_value`.
struct ArgumentSyntax {
  enum class Kind {
    /// The arguments are one JSON object, and no other member applies.
    json,
    /// A string has no quotes and runs up to `after_value`, so only the tool's schema tells 1 from
    /// "1". Other values are JSON, or Python's True, False and None.
    bare,
    /// Values are Python literals or JSON.
    python,
    /// A string stands between two `delimiter`s without escapes, and no key has quotes.
    delimited,
  };

  Kind kind = Kind::json;
  std::string before_key;
  std::string after_key;
  /// White space between a bare value and `after_value`, which is not part of the value.
  std::string padding;
  /// The first byte of this and of `delimiter` must not recur in them.
  std::string after_value;
  std::string separator;
  std::string delimiter;
  /// Whether keys come in alphabetical order, and not in the schema's.
  bool sorts_keys = false;
};

/// Calls are written as `opener bracket CALL (separator CALL)* closer`, and each CALL as
/// `HEAD ARGUMENTS tail`. All but `opener` are patterns, which call_pattern.h describes.
struct ToolSyntax {
  /// The name of vLLM's tool call parser. Versions of one syntax have the same name.
  std::string_view name;
  /// The marker that ends the text before the calls. Its first byte must not recur in it. If it is
  /// empty, a call must start the answer or one of its messages.
  std::string_view opener;
  std::string_view bracket;
  /// The spellings of HEAD. The chat template's comes first.
  std::vector<std::string_view> heads;
  ArgumentSyntax arguments;
  std::string_view tail;
  /// If the separator is empty, there can be only one call.
  std::string_view separator;
  std::string_view closer;
  /// A special token that may come before a call that has no opener.
  std::string_view optional_token;
  /// Whether a call's id must be `kShortCallIdLength` letters and digits.
  bool has_short_ids = false;

  /// A template has this syntax if the parser can read a call that it renders. This function
  /// replaces that test for templates that do not render `tool_calls`.
  bool (*detect)(const ChatFormat& format) = nullptr;
  /// Splits each message that the model would have generated as several answers.
  void (*split_answers)(Json& messages) = nullptr;
  /// Rewrites a request in OpenAI's form into the form that the template expects.
  void (*adapt)(Json& request) = nullptr;
};

inline constexpr size_t kShortCallIdLength = 9;

}  // namespace kbit::text
