// The patterns that describe the fixed text of a tool call. A pattern matches itself, except for
// the three placeholders below.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

namespace kbit::text {

/// The name of a tool, which is the same wherever it recurs. No name character may follow it.
inline constexpr std::string_view kNamePlaceholder = "$NAME";
/// A call's id of `kShortCallIdLength` letters and digits.
inline constexpr std::string_view kIdPlaceholder = "$ID";
/// Up to `kMaxPatternBlanks` bytes of white space.
inline constexpr std::string_view kBlanksPlaceholder = "~";
inline constexpr size_t kMaxPatternBlanks = 16;

/// The white space that may stand around markers.
inline constexpr std::string_view kBlanks = " \t\r\n";

bool is_tool_name_character(char byte);

struct PatternMatch {
  /// A match is partial if the text ends before it is decided.
  enum class Kind { none, partial, whole };

  bool is_whole() const { return kind == Kind::whole; }
  bool is_partial() const { return kind == Kind::partial; }

  Kind kind = Kind::none;
  size_t length = 0;
  /// The tool's name, if the pattern has one.
  std::string_view name;
};

/// As the only one of a list of tools, this stands for every name.
inline constexpr std::string_view kAnyTool = "*";

/// Matches `pattern` against the start of `text`. A name must be one of `tools`.
PatternMatch match_pattern(std::string_view pattern, std::string_view text,
                           std::span<const std::string> tools = {});

/// Matches the longest of `patterns`. The match is partial while that of any pattern is.
PatternMatch match_longest(std::span<const std::string> patterns, std::string_view text,
                           std::span<const std::string> tools = {});

/// Returns the part of a head that comes before the tool's name.
std::string_view before_name(std::string_view head);

/// Returns the offset of the longest suffix of `text` that is a prefix of `marker`.
size_t start_of_partial(std::string_view text, std::string_view marker);

}  // namespace kbit::text
