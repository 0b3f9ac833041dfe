#pragma once

#include <functional>
#include <map>
#include <string>

namespace kbit::text {

/// Bit flags for the JSON types. A number is an integer or a fraction.
namespace json_types {
inline constexpr unsigned kNull = 1, kBoolean = 2, kInteger = 4, kFraction = 8, kString = 16,
                          kArray = 32, kObject = 64, kAll = 127;
}

/// The `json_types` that a tool's schema allows for each of its parameters.
struct ParameterTypes {
  unsigned of(const std::string& key) const {
    const auto found = named.find(key);
    return found != named.end() ? found->second : others;
  }

  std::map<std::string, unsigned> named;
  unsigned others = json_types::kAll;
};

/// The parameter types of each tool, by its name.
using ToolTypes = std::map<std::string, ParameterTypes, std::less<>>;

}  // namespace kbit::text
