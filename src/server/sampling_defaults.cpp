#include "server/sampling_defaults.h"

#include <optional>
#include <string_view>
#include <vector>

#include <fmt/ranges.h>

namespace kbit::server {
namespace {

constexpr const char* kOverrideOption = "--override-generation-config";

}  // namespace

GenerateOptions read_sampling(Fields& fields) {
  return {.temperature = fields.number("temperature", 0, 100),
          .top_p = fields.number("top_p", 0, 1),
          .top_k = fields.integer("top_k", -1),
          .min_p = fields.number("min_p", 0, 1),
          .repetition_penalty = fields.number("repetition_penalty", 0.01, 100)};
}

GenerateOptions read_generation_overrides(const std::string& json) {
  if (json.empty()) return {};
  const Json object = parse_json(json, kOverrideOption);
  Fields fields(object, kOverrideOption);
  GenerateOptions overrides = read_sampling(fields);
  overrides.max_tokens = fields.integer("max_new_tokens", 1);
  overrides.min_tokens = fields.integer("min_new_tokens", 0);
  fields.unsupported("do_sample", "true", "set temperature to 0 for greedy decoding");
  fields.unsupported("max_tokens", "null", "write max_new_tokens");
  fields.unsupported("min_tokens", "null", "write min_new_tokens");
  fields.finish();
  return overrides;
}

std::string describe_defaults(const GenerationConfig& config, const GenerateOptions& overrides) {
  const GenerateOptions defaults = config.defaults();
  std::vector<std::string> from_option;
  std::vector<std::string> from_file;
  std::vector<std::string> neutral;
  const auto add = [&](std::string_view name, auto member, int neutral_value) {
    if (!(defaults.*member)) return;
    std::vector<std::string>& unforced = *(defaults.*member) == neutral_value ? neutral : from_file;
    ((overrides.*member) ? from_option : unforced)
        .push_back(fmt::format("{} {}", name, *(defaults.*member)));
  };
  add("temperature", &GenerateOptions::temperature, 1);
  add("top_p", &GenerateOptions::top_p, 1);
  add("top_k", &GenerateOptions::top_k, 0);
  add("min_p", &GenerateOptions::min_p, 0);
  add("repetition_penalty", &GenerateOptions::repetition_penalty, 1);
  add("max_new_tokens", &GenerateOptions::max_tokens, 0);
  add("min_new_tokens", &GenerateOptions::min_tokens, 0);
  if (!defaults.stop.empty())
    from_file.push_back(fmt::format("stop_strings {}", dump_json(Json(defaults.stop))));

  std::vector<std::string> groups;
  const auto add_group = [&](const std::vector<std::string>& values, const std::string& source) {
    if (!values.empty()) groups.push_back(fmt::format("{}{}", fmt::join(values, ", "), source));
  };
  add_group(from_option, fmt::format(" (from {})", kOverrideOption));
  add_group(from_file, fmt::format(" (from {})", fs::path(config.origin()).filename().string()));
  add_group(neutral, "");
  if (!config.unsupported_keys().empty())
    groups.push_back(fmt::format("not applied: {}", fmt::join(config.unsupported_keys(), ", ")));
  return fmt::format("{}", fmt::join(groups, "; "));
}

}  // namespace kbit::server
