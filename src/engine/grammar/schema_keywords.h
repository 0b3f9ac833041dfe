// What the keywords of one JSON Schema mean, apart from the grammar that enforces them.
#pragma once

#include <cstddef>
#include <functional>
#include <string_view>

#include "base/json.h"
#include "text/output/parameter_types.h"

namespace kbit::grammar {

namespace json_types = text::json_types;

/// Text counts toward a limit on work, since references can make a long one be read many times.
inline constexpr int kTextBytesPerWork = 8;
/// Is told the length of each reference or name before it is read, and may throw.
using TextMeter = std::function<void(size_t bytes)>;

/// The keyword's value, or null if `schema` lacks it.
const Json* keyword_of(const Json& schema, const char* name);
/// Throws an Error that names the first keyword that is not enforced, or whose value is wrong. It
/// does not look into the schemas that this one holds.
void check_keywords(const Json& schema);
/// Throws if an inner `$id` changes what a `$ref` means.
void check_reference_bases(const Json& root);
/// The `json_types` that the schema's `type` allows.
unsigned types_of(const Json& schema);
/// The one of the `json_types` that `value` has.
unsigned type_of_value(const Json& value);
/// The schema that a `$ref` within `root` points to.
const Json& resolve_reference(const Json& root, const Json& reference);
/// A regular expression for strings that have this `format`.
std::string_view pattern_of_format(std::string_view format);
/// Whether it is evident that no value satisfies two of the `branches`.
bool are_exclusive(const Json& root, const Json& branches, const TextMeter& meter);

}  // namespace kbit::grammar
