// The methods of lists, tuples and dicts that leave them as they are.
#include <algorithm>
#include <array>

#include "base/error.h"
#include "text/jinja/builtins/builtins.h"
#include "text/jinja/values/comparison.h"
#include "text/jinja/values/iteration.h"
#include "text/jinja/values/printing.h"

namespace kbit::jinja {
namespace {

Value copy_method(const Value& self, const Arguments& /*args*/) {
  return self;
}

Value count_items_method(const Value& self, const Arguments& args) {
  return std::ranges::count_if(self.as_sequence().items,
                               [&](const Value& item) { return equal(item, args[0]); });
}

Value index_of_item_method(const Value& self, const Arguments& args) {
  const Items& items = self.as_sequence().items;
  const auto position = [&](const Value& bound) {
    const std::int64_t index = bound.as_index();
    return std::clamp<std::int64_t>(index < 0 ? index + std::ssize(items) : index, 0,
                                    std::ssize(items));
  };
  const std::int64_t stop = args[2].is_none() ? std::ssize(items) : position(args[2]);
  for (std::int64_t index = position(args[1]); index < stop; ++index) {
    if (equal(items[index], args[0])) return index;
  }
  throw error("{} is not in the {}", describe(args[0]), self.type_name());
}

Value get_method(const Value& self, const Arguments& args) {
  const Value* const value = self.as_dict().find(args[0]);
  return value != nullptr ? *value : args[1];
}

template <SequenceKind kind>
Value view_method(const Value& self, const Arguments& /*args*/) {
  return view_of(self.as_dict(), kind);
}

constexpr auto kSequenceMethods = std::to_array<Builtin>({
    {"copy", "", copy_method},
    {"count", "value", count_items_method},
    {"index", "value, start=0, stop=none", index_of_item_method},
});

constexpr auto kDictMethods = std::to_array<Builtin>({
    {"copy", "", copy_method},
    {"get", "key, default=none", get_method},
    {"items", "", view_method<SequenceKind::dict_items>},
    {"keys", "", view_method<SequenceKind::dict_keys>},
    {"values", "", view_method<SequenceKind::dict_values>},
});

}  // namespace

std::span<const Builtin> sequence_methods() {
  return kSequenceMethods;
}

std::span<const Builtin> dict_methods() {
  return kDictMethods;
}

}  // namespace kbit::jinja
