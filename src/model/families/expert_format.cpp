#include "model/families/expert_format.h"

#include <fmt/format.h>

#include "base/error.h"
#include "nn/blocks/moe.h"

namespace kbit {

std::string_view moe_block_path(std::string_view path) {
  const size_t end = path.rfind(".experts.");
  KBIT_CHECK(end != std::string_view::npos);
  return path.substr(0, end);
}

std::string stack_path(const ModuleSpec& first, std::string_view path) {
  const char* name = "gate_up_proj";
  if (first.id.name == MoeSpec::kExpertUp) name = "up_proj";
  if (first.id.name == MoeSpec::kExpertDown) name = "down_proj";
  return fmt::format("{}.experts.{}", moe_block_path(path), name);
}

std::string ExpertFormat::current_path(std::string path) const {
  const auto [before, after] = renamed_block;
  if (const size_t at = path.find(before); at != std::string::npos)
    path.replace(at, before.size(), after);
  return path;
}

std::string ExpertFormat::stored_stack(const ModuleSpec& first, std::string_view path) const {
  const std::string_view own = first.id.name == MoeSpec::kExpertDown ? stored_down : stored_up;
  return own.empty() ? stack_path(first, path) : fmt::format("{}.{}", moe_block_path(path), own);
}

}  // namespace kbit
