// Plans which members the objects of a case have, and how each of them bears on its exclusions.
#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "engine/grammar/schema/compiler.h"

namespace kbit::grammar {

/// Sorted indices into `ObjectPlan::exclusions`.
using ExclusionIds = std::vector<size_t>;

/// A member whose name the schemas list.
struct NamedMember {
  /// A way to write the member, and the exclusions that an object then escapes.
  struct Variant {
    Demand value;
    ExclusionIds escaped;
  };

  std::string_view name;
  bool is_required = false;
  std::vector<Variant> variants;
  ExclusionIds escaped_if_absent;
};

/// The members with other names that match the same patterns. They follow the named ones.
struct OtherMembers {
  std::vector<Strings> keys;
  Demand value;
  /// For each exclusion, a schema that it has for these members, or null.
  Subschemas excluded_value;
};

struct ObjectPlan {
  struct Exclusion {
    Count property_count;
    /// The named members from this index on cannot escape it.
    size_t end_of_chances = 0;
  };

  Count property_count;
  std::vector<NamedMember> named;
  std::vector<OtherMembers> others;
  /// The exclusions that some objects of the plan fall under.
  std::vector<Exclusion> exclusions;
};

/// An object gets no members but the listed ones, unless its schema lists none, has patterns, has a
/// schema for additional properties, or needs more properties than it lists.
ObjectPlan plan_object(SchemaCompiler& compiler, const Case& whole, Place place);

}  // namespace kbit::grammar
