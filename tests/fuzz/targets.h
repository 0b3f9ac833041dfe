// Each target gives one input to a parser, and to the code that relies on what it read. It may
// refuse with an Error. Any other exception, crash, hang or huge allocation is a fault.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace kbit::fuzz {

struct Target {
  std::string_view name;
  /// `place` is a file's name, or a route.
  void (*run)(std::string_view place, std::string_view content);
};

std::span<const Target> targets();

/// An input is its place, a line break, and its content. Returns the refusal, if there is one.
std::string run(const Target& target, std::string_view input);

}  // namespace kbit::fuzz
