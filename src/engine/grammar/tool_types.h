#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "base/json.h"
#include "text/output/parameter_types.h"

namespace kbit::grammar {

/// Finds the types that tools' schemas allow for their parameters. It accepts any schema, also one
/// that cannot be enforced, and allows every type where it cannot tell.
class ToolTypeFinder {
 public:
  void add(const std::string& tool, const Json& schema);
  text::ToolTypes take() { return std::move(types_); }

 private:
  /// Whether the limits on recursion and on the work for all tools allow a look at `schema`.
  bool may_visit(const Json& schema, int depth);
  /// The target of the schema's `$ref`, or null.
  const Json* follow_reference(const Json& root, const Json& schema);
  void add_parameters(const Json& root, const Json& schema, int depth, text::ParameterTypes& found);
  unsigned possible_types(const Json& root, const Json& schema, int depth);

  text::ToolTypes types_;
  std::int64_t work_left_ = 1'000'000;
};

}  // namespace kbit::grammar
