// Jinja templates, in the dialect that transformers renders chat templates with.
#pragma once

#include <cstddef>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace kbit::jinja {

struct Program;

/// The half-open byte range [begin, end).
struct Span {
  size_t begin = 0;
  size_t end = 0;

  bool operator==(const Span&) const = default;
};

struct Rendered {
  std::string text;
  /// The parts of `text` that came from strings (keys too) in the untrusted variables. They are
  /// sorted, and none is empty or touches another.
  std::vector<Span> untrusted;
};

/// The resource limits of one rendering. Templates are untrusted, so none may hang or exhaust
/// memory.
struct Limits {
  /// A step is about one operation, one character examined or 64 bytes copied.
  size_t steps = 100'000'000;
  /// The size limit of any one string, and of the output.
  size_t string_bytes = size_t{64} << 20;
  /// The size limit of all values that are alive at once.
  size_t memory_bytes = size_t{512} << 20;
};

/// A parsed template. Copies are cheap, and any number of threads may render at once.
class Template {
 public:
  /// Throws an Error that gives the line, if `source` is malformed or uses something unsupported.
  explicit Template(std::string_view source);

  /// Each argument is an object of variables, or null; a name in both is taken from the untrusted
  /// one. Throws an Error that gives the line, if the template fails, calls `raise_exception` or
  /// passes a limit.
  Rendered render(const Json& trusted_variables, const Json& untrusted_variables,
                  const Limits& limits = {}) const;
  /// Renders like Jinja's StrictUndefined: only `default` and the tests `defined` and `undefined`
  /// accept a missing variable, attribute or item. Printing None is an error too. Adds the names of
  /// the variables that it looked up to `names_read`.
  std::string render_strictly(const Json& variables, std::set<std::string>& names_read) const;

 private:
  std::shared_ptr<const Program> program_;
};

}  // namespace kbit::jinja
