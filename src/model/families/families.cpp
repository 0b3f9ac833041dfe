#include "model/families/families.h"

#include <algorithm>
#include <array>

#include <fmt/format.h>

#include "base/strings.h"

namespace kbit {
namespace {
constexpr std::array kFamilies{&kLlama};
}

std::string Family::name_of(ModuleId module) const {
  return fmt::format(fmt::runtime(module_names.at(module.role)), module.layer);
}

const Family& family_of(const Config& config) {
  const auto type = config.get<std::string>("model_type");
  if (!type) throw config.bad_value("model_type", "the name of an architecture");
  const auto classes =
      config.get<std::vector<std::string>>("architectures").value_or(std::vector<std::string>());

  std::vector<std::string> supported;
  for (const Family* family : kFamilies) {
    // Early conversions spell the class LLaMAForCausalLM.
    const auto is_ours = [&](const std::string& name) {
      return ascii_lower(name) == ascii_lower(family->architecture);
    };
    if (family->model_type == *type && (classes.empty() || std::ranges::any_of(classes, is_ours))) {
      return *family;
    }
    supported.push_back(fmt::format("{} ({})", family->model_type, family->architecture));
  }
  throw error("the architecture {}{} in {} is not supported", *type,
              classes.empty() ? "" : fmt::format(" ({})", fmt::join(classes, ", ")),
              config.origin())
      .cure("choose a model of a supported family: {}", fmt::join(supported, ", "));
}

}  // namespace kbit
