// The kinds of value that a row can take. Each function binds a parser to a field.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "options/option.h"

namespace kbit::options {

inline constexpr double kNoLimit = std::numeric_limits<double>::max();
inline constexpr double kLargestFloat = std::numeric_limits<float>::max();

bool read_bool(const Given& given);
int read_int(const Given& given, int least);
std::uint64_t read_seed(const Given& given);
double read_number(const Given& given, double least = 0, double most = kNoLimit);
/// `choices` is written "a|b|c". Letter case does not matter.
std::string read_choice(const Given& given, std::string_view choices);
std::vector<std::string> split_choices(std::string_view choices);

std::string field_text(const std::vector<std::string>& target);
template <class T>
std::string field_text(const T& target) {
  return fmt::format("{}", target);
}
template <class T>
std::string field_text(const std::optional<T>& target) {
  return target ? field_text(*target) : "";
}

/// Binds `target`, which may be a std::optional, to `read`, which parses a Given.
template <class Target, class Read>
Value field(Type type, std::string placeholder, Target& target, Read read) {
  return {type, std::move(placeholder),
          [&target, parse = std::move(read)](const Given& given) { target = parse(given); },
          [&target] { return field_text(target); }};
}

template <class Target>
Value flag(Target& target) {
  return field(Type::flag, "", target, read_bool);
}

template <class Target>
Value integer(Target& target, int least) {
  return field(Type::integer, "N", target, [least](const Given& g) { return read_int(g, least); });
}

template <class Target>
Value seed(Target& target) {
  return field(Type::integer, "N", target, read_seed);
}

template <class Target>
Value number(Target& target, double least = 0, double most = kNoLimit) {
  if (std::is_same_v<Target, float> || std::is_same_v<Target, std::optional<float>>)
    most = std::min(most, kLargestFloat);
  return field(Type::number, "X", target,
               [least, most](const Given& given) { return read_number(given, least, most); });
}

/// Takes text that is not empty.
Value text(std::string placeholder, std::string& target, Type type = Type::text);
/// Takes any text.
Value text(std::string placeholder, std::optional<std::string>& target);
Value path(std::string placeholder, std::string& target);
Value json_object(std::string& target);
/// `choices` is a literal such as "a|b|c". It is also the placeholder, unless one is given.
Value one_of(std::string_view choices, std::string& target, std::string_view placeholder = {});
/// Takes a floating-point type under any name that transformers or vLLM accepts.
Value dtype(std::string& target);
/// Takes a list of UTF-8 texts, which are never split.
Value texts(const std::string& placeholder, std::vector<std::string>& target,
            Type type = Type::texts);
Value data_files(std::vector<std::string>& target);
/// Takes a list of names, separated by commas or spaces.
Value names(std::vector<std::string>& target);
/// Takes a list of finite numbers of either sign.
Value numbers(std::vector<double>& target);
/// Takes bytes with an optional unit: 4GB is 4 * 1000^3, and 4GiB is 4 * 1024^3.
Value byte_size(std::uint64_t& target);

/// Accepts, with a note, an option of another tool that cannot change kbit's result.
Value no_effect(Type type = Type::any);
/// Refuses a name that people try for an option that kbit names differently. `cure` is a literal.
Value misnamed(const char* cure, Type type = Type::any);
/// Refuses an option of another tool, unless its value is `current`, which is what kbit does.
Value unsupported(Type type, std::optional<std::string> current = {});

}  // namespace kbit::options
