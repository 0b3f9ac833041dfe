#include "train/compat_version.h"

#include <nlohmann/json.hpp>

#include "base/error.h"

namespace kbit::train {

CompatVersion read_compat_version(const Json& stored, const std::filesystem::path& file) {
  const Json version = stored.value(kCompatVersionKey, Json(static_cast<int>(CompatVersion::v1)));
  for (const CompatVersion compat : {CompatVersion::v1, CompatVersion::v2, CompatVersion::v3,
                                     CompatVersion::v4, CompatVersion::v5}) {
    if (version == static_cast<int>(compat)) return compat;
  }
  throw error("{} has {} {}, and this kbit knows versions up to {}", file.string(),
              kCompatVersionKey, version.dump(), static_cast<int>(kCurrentCompatVersion))
      .cure("update kbit");
}

}  // namespace kbit::train
