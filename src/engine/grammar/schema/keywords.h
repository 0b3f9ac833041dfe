#pragma once

#include <map>
#include <string_view>

#include "base/json.h"

namespace kbit::grammar {

/// The keywords of one schema that limit its values, without its annotations.
class Keywords {
 public:
  /// Throws an Error that names the first keyword that is not implemented, or whose value has the
  /// wrong shape. It does not look into the schemas that this one holds.
  explicit Keywords(const Json& schema);

  /// The keyword's value, or null.
  const Json* operator[](std::string_view keyword) const;
  size_t size() const { return values_.size(); }
  /// Whether there is a keyword other than `type`, `nullable` and the applicators.
  bool has_limits() const { return has_limits_; }

 private:
  std::map<std::string_view, const Json*> values_;
  bool has_limits_ = false;
};

}  // namespace kbit::grammar
