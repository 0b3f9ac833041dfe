#include "options/values.h"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/byte_size.h"
#include "base/log.h"
#include "base/strings.h"
#include "base/utf8.h"

namespace kbit::options {
namespace {

/// Leaves out empty parts. A separator inside brackets or braces belongs to a regular expression.
std::vector<std::string> split_at(std::string_view separators, std::string_view list) {
  std::vector<std::string> parts(1);
  int depth = 0;
  for (const char c : list) {
    depth += static_cast<int>(c == '[' || c == '{') - static_cast<int>(c == ']' || c == '}');
    if (depth > 0 || separators.find(c) == std::string_view::npos) {
      parts.back() += c;
    } else {
      parts.emplace_back();
    }
  }
  std::erase(parts, "");
  return parts;
}

std::string read_text(const Given& given) {
  if (given.text.empty()) throw UsageError(given.name + " is empty", "give it a value");
  return given.text;
}

}  // namespace

bool read_bool(const Given& given) {
  const std::string lower = ascii_lower(given.text);
  if (lower == "true" || lower == "yes" || lower == "on" || lower == "1") return true;
  if (lower == "false" || lower == "no" || lower == "off" || lower == "0") return false;
  throw given.invalid("true or false");
}

int read_int(const Given& given, int least) {
  const auto parsed = to_number<int>(given.text);
  if (parsed && *parsed >= least) return *parsed;
  throw given.invalid(
      fmt::format("a whole number from {} to {}", least, std::numeric_limits<int>::max()));
}

std::uint64_t read_seed(const Given& given) {
  if (const auto parsed = to_number<std::uint64_t>(given.text)) return *parsed;
  throw given.invalid("a whole number from 0 to 2^64 - 1");
}

double read_number(const Given& given, double least, double most) {
  const auto parsed = to_number<double>(given.text);
  if (parsed && *parsed >= least && *parsed <= most) return *parsed;
  // A limit that only the type sets is mentioned only if the value exceeds it.
  const bool is_open = most >= kLargestFloat && !(parsed > most);
  throw given.invalid(is_open ? fmt::format("a number of at least {}", least)
                              : fmt::format("a number from {:g} to {:g}", least, most));
}

std::string read_choice(const Given& given, std::string_view choices) {
  std::string lower = ascii_lower(given.text);
  if (std::ranges::count(split_choices(choices), lower) == 0) throw given.invalid(choices);
  return lower;
}

std::vector<std::string> split_choices(std::string_view choices) {
  return split_at("|", choices);
}

std::string field_text(const std::vector<std::string>& target) {
  return fmt::format("{}", fmt::join(target, ","));
}

Value text(std::string placeholder, std::string& target, Type type) {
  return field(type, std::move(placeholder), target, read_text);
}

Value text(std::string placeholder, std::optional<std::string>& target) {
  return field(Type::text, std::move(placeholder), target, [](const Given& g) { return g.text; });
}

Value path(std::string placeholder, std::string& target) {
  return text(std::move(placeholder), target, Type::path);
}

Value json_object(std::string& target) {
  return text("JSON", target, Type::json);
}

Value one_of(std::string_view choices, std::string& target, std::string_view placeholder) {
  Value value = field(Type::text, std::string(placeholder.empty() ? choices : placeholder), target,
                      [choices](const Given& given) { return read_choice(given, choices); });
  value.choices = split_choices(choices);
  return value;
}

Value dtype(std::string& target) {
  static constexpr std::string_view kChoices = "auto|float32|bfloat16|float16";
  Value value = field(Type::dtype, "TYPE", target, [](Given given) -> std::string {
    if (given.text.starts_with("torch.")) given.text.erase(0, given.text.find('.') + 1);
    if (given.text == "half") return "float16";
    return given.text == "float" ? "float32" : read_choice(given, kChoices);
  });
  value.choices = split_choices(kChoices);
  return value;
}

Value texts(const std::string& placeholder, std::vector<std::string>& target, Type type) {
  const auto store = [&target](const Given& given) {
    if (utf8::find_invalid(given.text) != std::string::npos)
      throw UsageError(given.name + " is not valid UTF-8", "convert it");
    target.push_back(read_text(given));
  };
  return {type, placeholder + "...", store, [&target] { return field_text(target); }};
}

Value data_files(std::vector<std::string>& target) {
  return texts("FILE", target, Type::data);
}

Value names(std::vector<std::string>& target) {
  const auto store = [&target](const Given& given) {
    const std::vector<std::string> parts = split_at(", \t\n", given.text);
    if (parts.empty()) throw given.invalid("names");
    target.insert(target.end(), parts.begin(), parts.end());
  };
  return {Type::names, "NAME...", store, [&target] { return field_text(target); }};
}

Value numbers(std::vector<double>& target) {
  const auto store = [&target](const Given& given) {
    const std::optional<double> parsed = to_number<double>(given.text);
    if (!parsed || !std::isfinite(*parsed)) throw given.invalid("numbers");
    target.push_back(*parsed);
  };
  return {Type::numbers, "X...", store,
          [&target] { return fmt::format("{}", fmt::join(target, ",")); }};
}

Value byte_size(std::uint64_t& target) {
  const auto store = [&target](const Given& given) {
    const auto bytes = parse_byte_size(given.text);
    if (!bytes) throw given.invalid(kByteSizeExamples);
    target = *bytes;
  };
  const auto show = [&target] {
    constexpr std::uint64_t kMebibyte = 1 << 20;
    if (target % kMebibyte == 0) return fmt::format("{}MiB", target / kMebibyte);
    return target % 1'000'000'000 == 0 ? fmt::format("{}GB", target / 1'000'000'000)
                                       : field_text(target);
  };
  return {Type::size, "SIZE", store, show};
}

Value no_effect(Type type) {
  const auto note = [](const Given& given) {
    log::info("note: {} has no effect here", given.name);
  };
  return {.type = type, .store = note, .support = Support::ignored};
}

Value misnamed(const char* cure, Type type) {
  const auto refuse = [cure](const Given& given) {
    throw UnknownOption(given.name + " is not an option of kbit", spell_options(cure));
  };
  return {.type = type, .store = refuse, .support = Support::refused};
}

Value unsupported(Type type, std::optional<std::string> current) {
  const auto refuse = [allowed = std::move(current)](const Given& given) {
    if (given.text == allowed || (allowed == "0" && read_number(given) == 0)) return;
    throw UsageError((allowed ? given.describe() : given.name) + " is not supported yet",
                     "leave it out");
  };
  return {.type = type, .store = refuse, .support = Support::refused};
}

}  // namespace kbit::options
