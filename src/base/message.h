// Formats messages for the user. Sources write an option as the command line does (`--max-tokens`),
// and a front end with another syntax installs a speller that rewrites it (`max_tokens=`). Only
// kbit's own literals are rewritten, never the values that are formatted into them.
#pragma once

#include <atomic>
#include <string>
#include <string_view>

#include <fmt/core.h>

namespace kbit {

/// Returns `literal` with its options respelled. The result lives as long as the process.
using OptionSpeller = const std::string& (*)(std::string_view literal);
inline std::atomic<OptionSpeller> option_speller{nullptr};

/// Respells the options in a literal that is not a format string, such as an argument of one.
inline const char* spell_options(const char* literal) {
  const OptionSpeller speller = option_speller;
  return speller != nullptr ? speller(literal).c_str() : literal;
}

/// Works like `fmt::format`, but first respells the options in the format string.
template <class... Args>
std::string format_message(fmt::format_string<Args...> format, Args&&... args) {
  fmt::string_view text = format;
  if (const OptionSpeller speller = option_speller) text = speller({text.data(), text.size()});
  return fmt::vformat(text, fmt::make_format_args(args...));
}

}  // namespace kbit
