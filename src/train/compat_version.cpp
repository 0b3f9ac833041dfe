#include "train/compat_version.h"

#include <nlohmann/json.hpp>

#include "base/error.h"

namespace kbit::train {

Rules read_rules(const Json& stored, const std::filesystem::path& file) {
  const Json version = stored.value(kRulesKey, Json(static_cast<int>(Rules::v1)));
  for (const Rules rules : {Rules::v1, Rules::v2}) {
    if (version == static_cast<int>(rules)) return rules;
  }
  throw error("{} has {} {}, and this kbit knows versions up to {}", file.string(), kRulesKey,
              version.dump(), static_cast<int>(kCurrentRules))
      .cure("update kbit");
}

}  // namespace kbit::train
