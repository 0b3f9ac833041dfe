#include "cli/option.h"

#include <cmath>
#include <utility>

#include "base/byte_size.h"
#include "base/log.h"
#include "base/strings.h"
#include "base/utf8.h"

namespace kbit::cli {
namespace {

std::uint64_t read_byte_size(const Given& given) {
  if (const auto bytes = parse_byte_size(given.text)) return *bytes;
  throw given.invalid(kByteSizeExamples);
}

}  // namespace

std::string Given::describe() const {
  if (bare) return name;
  return from_file ? fmt::format("{} ({})", name, text) : fmt::format("{} {}", name, text);
}

UsageError Given::invalid(std::string_view expected) const {
  return UsageError(fmt::format("{} takes {}, not '{}'", name, expected, text));
}

std::optional<bool> parse_bool(std::string_view text) {
  const std::string lower = ascii_lower(text);
  if (lower == "true" || lower == "yes" || lower == "on" || lower == "1") return true;
  if (lower == "false" || lower == "no" || lower == "off" || lower == "0") return false;
  return {};
}

bool read_bool(const Given& given) {
  if (const auto value = parse_bool(given.text)) return *value;
  throw given.invalid("true or false");
}

int read_int(const Given& given, int least) {
  const auto number = to_number<int>(given.text);
  if (number && *number >= least) return *number;
  throw given.invalid(
      fmt::format("a whole number from {} to {}", least, std::numeric_limits<int>::max()));
}

double read_number(const Given& given, double most) {
  const auto number = to_number<double>(given.text);
  if (number && *number >= 0 && *number <= most) return *number;
  throw given.invalid(most == std::numeric_limits<double>::max()
                          ? "a number of at least 0"
                          : fmt::format("a number from 0 to {}", most));
}

std::string read_choice(const Given& given, std::string_view choices) {
  std::string lower = ascii_lower(given.text);
  if (lower.find('|') != std::string::npos ||
      fmt::format("|{}|", choices).find(fmt::format("|{}|", lower)) == std::string::npos) {
    throw given.invalid(choices);
  }
  return lower;
}

Value toggle(bool& target) {
  return {Arity::toggle, "", [&target](const Given& given) { target = read_bool(given); }};
}

Value toggle(std::optional<bool>& target) {
  return {Arity::toggle, "", [&target](const Given& given) { target = read_bool(given); }};
}

Value text(std::string placeholder, std::string& target) {
  return {Arity::one, std::move(placeholder), [&target](const Given& given) {
            if (given.text.empty()) throw UsageError(given.name + " is empty", "give it a value");
            target = given.text;
          }};
}

Value text(std::string placeholder, std::optional<std::string>& target) {
  return {Arity::one, std::move(placeholder),
          [&target](const Given& given) { target = given.text; }};
}

Value one_of(std::string placeholder, std::string_view choices, std::string& target) {
  return {Arity::one, std::move(placeholder),
          [choices, &target](const Given& given) { target = read_choice(given, choices); }};
}

Value texts(std::string placeholder, std::vector<std::string>& target) {
  return {Arity::several, std::move(placeholder) + "...", [&target](const Given& given) {
            if (given.text.empty()) throw UsageError(given.name + " is empty", "give it a value");
            if (utf8::find_invalid(given.text) != std::string::npos) {
              throw UsageError(given.name + " is not valid UTF-8", "convert it");
            }
            target.push_back(given.text);
          }};
}

Value names(std::vector<std::string>& target) {
  return {Arity::several, "NAME...", [&target](const Given& given) {
            constexpr std::string_view kSeparators = ", \t\n";
            size_t first = given.text.find_first_not_of(kSeparators);
            if (first == std::string::npos) throw given.invalid("names");
            while (first != std::string::npos) {
              const size_t end = given.text.find_first_of(kSeparators, first);
              target.push_back(given.text.substr(first, end - first));
              first = given.text.find_first_not_of(kSeparators, end);
            }
          }};
}

Value real(std::optional<float>& target, float least, float most) {
  return {Arity::one, "X", [&target, least, most](const Given& given) {
            target = to_number<float>(given.text);
            if (target && *target >= least && *target <= most) return;
            throw given.invalid(most == std::numeric_limits<float>::max()
                                    ? fmt::format("a number of at least {}", least)
                                    : fmt::format("a number from {} to {}", least, most));
          }};
}

Value positive(std::optional<float>& target) {
  return {Arity::one, "X", [&target](const Given& given) {
            target = to_number<float>(given.text);
            if (!target || !std::isfinite(*target) || *target <= 0) {
              throw given.invalid("a number above 0");
            }
          }};
}

Value seed(std::optional<std::uint64_t>& target) {
  return {Arity::one, "N", [&target](const Given& given) {
            target = to_number<std::uint64_t>(given.text);
            if (!target) throw given.invalid("a whole number from 0 to 2^64 - 1");
          }};
}

Value byte_size(std::uint64_t& target) {
  return {Arity::one, "SIZE", [&target](const Given& given) { target = read_byte_size(given); }};
}

Value no_effect(Arity arity) {
  return {arity, "",
          [](const Given& given) { log::info("note: {} has no effect here", given.name); }};
}

Value misnamed(Arity arity, std::string_view instead) {
  return {arity, "", [cure = fmt::format("use {}", instead)](const Given& given) {
            throw UsageError(given.name + " is not an option of kbit", cure);
          }};
}

Value planned(Arity arity, std::optional<std::string> current) {
  return {arity, "", [current = std::move(current)](const Given& given) {
            // 0.0 is 0.
            if (current == "0" && read_number(given) == 0) return;
            if (given.text != current) throw not_supported(current ? given.describe() : given.name);
          }};
}

}  // namespace kbit::cli
