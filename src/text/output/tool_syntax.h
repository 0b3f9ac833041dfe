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

/// The other spellings and places in which models write calls, and in which vLLM's parsers find
/// them. A call that `tool_choice` demands keeps to the chat template's spelling.
struct CallVariants {
  /// Patterns that may stand for the members of `ToolSyntax` with the same names.
  std::vector<std::string_view> heads;
  std::vector<std::string_view> tails;
  std::vector<std::string_view> separators;
  /// Heads that begin a call without the opener and the bracket, at the start of the answer. Each
  /// has fixed text after the name.
  std::vector<std::string_view> unopened_heads;
  /// Whether those heads also begin a call in the middle of text. They then start with fixed text.
  bool unopened_heads_follow_text = false;
  /// A call in text may also be `NAMELESS_HEAD ARGUMENTS late_name tail`, as late_name.h describes.
  /// Each head starts with a brace and ends with optional white space.
  std::vector<std::string_view> nameless_heads;
  std::string_view late_name;
  /// Whether a call ends reasoning that the model has not closed. The text before a head's name
  /// decides that, so an opener that is only mentioned may stay reasoning.
  bool ends_reasoning = false;
  /// Whether text and further calls may follow the closer.
  bool text_may_follow = false;
};

/// Calls are written as `opener bracket CALL (separator CALL)* closer`, and each CALL as
/// `HEAD ARGUMENTS tail`. All but `opener` are patterns, which call_pattern.h describes.
struct ToolSyntax {
  /// Returns `heads`, and then those of the variants.
  std::vector<std::string_view> all_heads() const {
    std::vector<std::string_view> all = heads;
    all.insert(all.end(), variants.heads.begin(), variants.heads.end());
    return all;
  }

  /// The name of vLLM's tool call parser. Versions of one syntax have the same name.
  std::string_view name;
  /// The marker that ends the text before the calls. If it is empty,
  /// a call must start the answer or one of its messages.
  std::string_view opener;
  std::string_view bracket;
  /// The spellings of HEAD. The chat template's comes first.
  std::vector<std::string_view> heads;
  ArgumentSyntax arguments;
  std::string_view tail;
  /// If the separator is empty, the chat template writes only one call.
  std::string_view separator;
  std::string_view closer;
  /// A special token that may come before a call that has no opener.
  std::string_view optional_token;
  /// Whether a call's id must be `kShortCallIdLength` letters and digits.
  bool has_short_ids = false;
  CallVariants variants;

  /// A template has this syntax if the parser can read a call that it renders. This function
  /// replaces that test for templates that do not render `tool_calls`.
  bool (*detect)(const ChatFormat& format) = nullptr;
  /// Splits each message that the model would have generated as several answers.
  void (*split_answers)(Json& messages) = nullptr;
  /// Rewrites a request in OpenAI's form into the form that the template expects.
  void (*adapt)(Json& request) = nullptr;
};

/// The syntax of the fallback template. Its models were not trained to stop after a call, and often
/// draft one while they reason, so this is Hermes's syntax without those two variants.
extern const ToolSyntax kFallbackCalls;

inline constexpr size_t kShortCallIdLength = 9;

}  // namespace kbit::text
