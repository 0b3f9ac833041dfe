// Python's pickle format, read as data: a call is recorded, never made.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace kbit::pytorch {

struct PickleValue {
  enum class Kind { none, integer, real, string, tuple, list, dict, global, call, persistent_id };

  Kind kind = Kind::none;
  /// The value of an integer. True and False are integers.
  std::int64_t number = 0;
  /// The text of a string, or a global's "module.name".
  std::string_view text;
  /// A sequence's elements; a dict's keys and values in turn; a call's global and its tuple of
  /// arguments; or a persistent id's one value. They may form cycles.
  std::vector<PickleValue*> items;
};

/// Owns the values of one pickle, whose strings are views into its bytes. Nothing here recurses,
/// and a limit on the number of instructions bounds both time and memory.
class Pickle {
 public:
  using AllowList = std::function<bool(std::string_view global)>;

  /// Throws at the first global that is not allowed. `collections.OrderedDict` always is, and makes
  /// a dict. An Error leaves it to the caller to name the file.
  Pickle(std::string_view bytes, const AllowList& allowed);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  const PickleValue& root() const { return *root_; }

 private:
  class Machine;

  std::deque<PickleValue> values_;
  std::deque<std::string> global_names_;
  const PickleValue* root_;
};

}  // namespace kbit::pytorch
