#include "model/formats/auto_round.h"

#include <optional>
#include <string>
#include <utility>

#include "model/formats/awq.h"
#include "model/formats/gptq.h"

namespace kbit {
namespace {

const QweightLayout& auto_round_layout(const Config& config) {
  // Old releases name the packing by the kernels that it is for.
  const std::string key = config.has("packing_format") ? "packing_format" : "backend";
  const std::string packing = config.get<std::string>(key).value_or("auto");
  const auto mentions = [&](const char* part) { return packing.find(part) != std::string::npos; };
  if (mentions("awq")) return kAwqLayout;
  if (packing == "auto_round" || mentions("gptqmodel")) return kGptqV2Layout;
  if (packing == "auto" || mentions("gptq")) return kGptqV1Layout;
  throw config.unsupported(key, "auto_round, auto_round:auto_gptq or auto_round:auto_awq");
}

/// Gives nothing for a module that is left in floating point.
std::optional<QweightType> auto_round_type(const Config& config, const QweightType& defaults,
                                           const QweightLayout& layout) {
  if (config.get<int>("bits").value_or(0) >= 16) return std::nullopt;
  if (config.get<std::string>("data_type").value_or("int").find("int") == std::string::npos)
    throw config.unsupported("data_type", "int");
  return defaults.updated(config, layout);
}

}  // namespace

std::shared_ptr<const CheckpointFormat> read_auto_round_format(const Config& config) {
  // These ask for rotations of the activations at run time.
  for (const char* key : {"rotation_config", "spinquant_config", "hadamard_config"}) {
    if (!config.section(key).keys().empty()) throw config.unsupported(key, "absent");
  }
  const QweightLayout& layout = auto_round_layout(config);
  const std::optional<QweightType> type = auto_round_type(config, {}, layout);
  if (!type) throw config.unsupported("bits", "2 to 8");
  const Config extra = config.section("extra_config");
  QweightSettings settings{
      .name = "auto-round", .type = *type, .quantizes_head = extra.has("lm_head")};
  for (const std::string& key : extra.keys()) {
    const bool is_regex = key.find_first_of("\\*^$[(|") != std::string::npos;
    settings.add_override(is_regex ? "re:.*" + key : key,
                          auto_round_type(extra.section(key), *type, layout));
  }
  return make_qweight_format(std::move(settings), layout);
}

}  // namespace kbit
