#include "text/output/call_pattern.h"

#include <algorithm>
#include <cctype>

#include "text/output/tool_syntax.h"

namespace kbit::text {

bool is_tool_name_character(char byte) {
  return std::isalnum(static_cast<unsigned char>(byte)) != 0 ||
         std::string_view("_-.:/").find(byte) != std::string_view::npos;
}

PatternMatch match_pattern(std::string_view pattern, std::string_view text,
                           std::span<const std::string> tools) {
  constexpr PatternMatch kPartial{PatternMatch::Kind::partial};
  const auto take = [&](std::string_view placeholder) {
    const bool is_next = pattern.starts_with(placeholder);
    if (is_next) pattern.remove_prefix(placeholder.size());
    return is_next;
  };
  PatternMatch match{PatternMatch::Kind::whole};
  while (!pattern.empty()) {
    const std::string_view rest = text.substr(match.length);
    if (rest.empty()) return kPartial;
    if (take(kNamePlaceholder)) {
      const std::string_view name =
          rest.substr(0, std::ranges::find_if_not(rest, is_tool_name_character) - rest.begin());
      const bool is_any = !name.empty() && tools.size() == 1 && tools[0] == kAnyTool;
      if (name.size() == rest.size()) {
        const auto is_begun = [&](const std::string& tool) { return tool.starts_with(name); };
        return is_any || std::ranges::any_of(tools, is_begun) ? kPartial : PatternMatch();
      }
      const bool is_tool = is_any || std::ranges::count(tools, name) > 0;
      if (!is_tool || (!match.name.empty() && name != match.name)) return {};
      match.name = name;
      match.length += name.size();
    } else if (take(kIdPlaceholder)) {
      if (rest.size() < kShortCallIdLength) return kPartial;
      match.length += kShortCallIdLength;
    } else if (take(kBlanksPlaceholder)) {
      const size_t blanks = std::min(rest.find_first_not_of(kBlanks), kMaxPatternBlanks);
      if (blanks >= rest.size()) return kPartial;
      match.length += blanks;
    } else if (take(rest.substr(0, 1))) {
      ++match.length;
    } else {
      return {};
    }
  }
  return match;
}

PatternMatch match_longest(std::span<const std::string> patterns, std::string_view text,
                           std::span<const std::string> tools) {
  PatternMatch longest;
  for (const std::string& pattern : patterns) {
    const PatternMatch match = match_pattern(pattern, text, tools);
    if (match.is_partial()) return match;
    if (match.is_whole() && match.length >= longest.length) longest = match;
  }
  return longest;
}

std::string_view before_name(std::string_view head) {
  return head.substr(0, head.find(kNamePlaceholder));
}

size_t start_of_partial(std::string_view text, std::string_view marker) {
  size_t at = text.size() - std::min(text.size(), marker.size());
  while (!marker.starts_with(text.substr(at))) ++at;
  return at;
}

}  // namespace kbit::text
