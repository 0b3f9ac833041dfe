#include "text/output/late_name.h"

#include <nlohmann/json.hpp>

#include "text/output/argument_reader.h"

namespace kbit::text {

LateNamedCall match_late_named_call(const OutputFormat& format, std::string_view text) {
  const CallVariants& variants = format.syntax->variants;
  PatternMatch head;
  for (const std::string_view pattern : variants.nameless_heads) {
    if (head.kind == PatternMatch::Kind::none) head = match_pattern(pattern, text);
  }
  if (!head.is_whole()) return {head};
  if (text[head.length] != '{') return {};

  std::string_view arguments = text.substr(head.length, kMaxHeldArgumentBytes);
  std::string_view rest = arguments;
  ArgumentReader reader(format.syntax->arguments, nullptr);
  reader.read(rest);
  if (!reader.is_done()) {
    if (arguments.size() == kMaxHeldArgumentBytes) return {};
    return {{PatternMatch::Kind::partial}};
  }
  arguments.remove_suffix(rest.size());
  const size_t end = head.length + arguments.size();
  PatternMatch name = match_pattern(variants.late_name, text.substr(end), format.non_strict_tools);
  if (name.is_whole() && !Json::accept(arguments)) return {};
  name.length += end;
  return {name, arguments};
}

}  // namespace kbit::text
