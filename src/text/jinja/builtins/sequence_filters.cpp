// Filters that go through the items of a value.
#include <algorithm>
#include <array>

#include "base/error.h"
#include "text/jinja/builtins/builtins.h"
#include "text/jinja/values/access.h"
#include "text/jinja/values/comparison.h"
#include "text/jinja/values/iteration.h"
#include "text/jinja/values/numbers.h"
#include "text/jinja/values/operators.h"
#include "text/jinja/values/printing.h"
#include "text/jinja/values/text_operations.h"
#include "text/jinja/values/unicode.h"

namespace kbit::jinja {
namespace {

/// Follows a filter's `attribute`: none for the item itself, an index, or a path like "a.0.b".
Value follow_path(Value item, const Value& path, const Value& fallback = {}) {
  const auto step = [&](const Value& key) {
    item = get_item(item, key);
    if (item.is_undefined() && !fallback.is_none()) item = fallback;
  };
  if (path.is_string()) {
    const Text dot(".");
    for (const Text& part : split(path.as_text(), &dot, kUnlimited, Side::left)) {
      const bool index = !part.empty() && part.view().find_first_not_of("0123456789") == kNotFound;
      step(index ? Value(parse_integer(part.view(), 10).value()) : Value(part));
    }
  } else if (!path.is_none()) {
    step(path);
  }
  return item;
}

Value comparison_key(const Value& value, const Value& case_sensitive) {
  return value.is_string() && !case_sensitive.truthy() ? Value(to_lower(value.as_text())) : value;
}

/// Each item with its key, in a stable order.
template <class KeyOf>
MeteredVector<Dict::Entry> sort_by(const Value& items, bool reverse, const KeyOf& key_of) {
  MeteredVector<Dict::Entry> entries;
  for (const Value& item : items_of(items)) entries.push_back({key_of(item), item});
  std::ranges::stable_sort(entries, [&](const Dict::Entry& left, const Dict::Entry& right) {
    const std::partial_ordering order = compare(left.key, right.key);
    return reverse ? std::is_gt(order) : std::is_lt(order);
  });
  return entries;
}

Value values_of(std::span<const Dict::Entry> entries) {
  Items values;
  for (const Dict::Entry& entry : entries) values.push_back(entry.value);
  return Value::list(std::move(values));
}

Arguments without_first(const Arguments& arguments, size_t count) {
  const std::span rest = std::span(arguments.positional).subspan(count);
  return {.positional = Items(rest.begin(), rest.end()), .keywords = arguments.keywords};
}

/// `map` and `select` treat any false value, including none, as empty.
Iterator iterate_if_true(const Value& value) {
  return iterate(value.truthy() ? value : Value::list({}));
}

Value batch_filter(const Value& self, const Arguments& args) {
  const std::int64_t size = args[0].as_index();
  Items rows;
  Items row;
  for (const Value& item : items_of(self)) {
    if (std::ssize(row) == size) rows.push_back(Value::list(std::exchange(row, {})));
    row.push_back(item);
  }
  if (!row.empty()) {
    while (!args[1].is_none() && std::ssize(row) < size) row.push_back(args[1]);
    rows.push_back(Value::list(std::move(row)));
  }
  return generate(std::move(rows));
}

Value dictsort_filter(const Value& self, const Arguments& args) {
  const std::string_view by = args[1].as_view();
  if (by != "key" && by != "value") {
    throw error("dictsort cannot sort by {}", describe(args[1])).cure("use 'key' or 'value'");
  }
  return values_of(sort_by(
      view_of(self.as_dict(), SequenceKind::dict_items), args[2].truthy(), [&](const Value& pair) {
        return comparison_key(pair.as_sequence().items[by == "key" ? 0 : 1], args[0]);
      }));
}

Value no_such_item() {
  return Value::undefined("the sequence is empty");
}

Value first_filter(const Value& self, const Arguments& /*args*/) {
  return iterate(self)().value_or(no_such_item());
}

Value groupby_filter(const Value& self, const Arguments& args) {
  static constexpr std::array<std::string_view, 2> kFields = {"grouper", "list"};
  const auto label_of = [&](const Value& item) { return follow_path(item, args[0], args[1]); };
  const auto entries = sort_by(
      self, false, [&](const Value& item) { return comparison_key(label_of(item), args[2]); });
  Items groups;
  for (auto begin = entries.begin(); begin != entries.end();) {
    const auto end = std::find_if(begin + 1, entries.end(), [&](const Dict::Entry& entry) {
      return !equal(entry.key, begin->key);
    });
    groups.emplace_back(Sequence{.kind = SequenceKind::tuple,
                                 .items = {label_of(begin->value), values_of({begin, end})},
                                 .fields = kFields});
    begin = end;
  }
  return Value::list(std::move(groups));
}

Value items_filter(const Value& self, const Arguments& /*args*/) {
  if (self.is_undefined()) return generate({});
  return generate(items_of(view_of(self.as_dict(), SequenceKind::dict_items)));
}

Value join_filter(const Value& self, const Arguments& args) {
  Text out;
  bool first = true;
  for (const Value& item : items_of(self)) {
    if (!std::exchange(first, false)) append_str(out, args[0]);
    append_str(out, follow_path(item, args[1]));
  }
  return out;
}

Value last_filter(const Value& self, const Arguments& /*args*/) {
  if (length_of(self) == 0) return no_such_item();
  if (self.is_dict()) return self.as_dict().entries().back().key;
  return self.is_string() ? get_item(self, -1) : self.as_sequence().items.back();
}

Value length_filter(const Value& self, const Arguments& /*args*/) {
  return length_of(self);
}

Value list_filter(const Value& self, const Arguments& /*args*/) {
  return Value::list(items_of(self));
}

Value map_filter(const Value& self, const Arguments& args) {
  std::function<Value(const Value&)> convert;
  if (args.positional.empty()) {
    convert = [bound = bind_arguments("map", "attribute, default=none", args)](const Value& item) {
      return follow_path(item, bound[0], bound[1]);
    };
  } else {
    convert = [&filter = filter_named(args[0].as_view()),
               rest = without_first(args, 1)](const Value& item) { return filter(item, rest); };
  }
  return Sandbox::make<Generator>([convert, next = iterate_if_true(self)] {
    const std::optional<Value> item = next();
    return item ? std::optional(convert(*item)) : std::nullopt;
  });
}

/// `min` or `max`: the first item that no other beats.
template <Operator beats>
Value extreme_filter(const Value& self, const Arguments& args) {
  std::optional<Dict::Entry> best;
  for (const Value& item : items_of(self)) {
    const Value key = comparison_key(follow_path(item, args[1]), args[0]);
    if (!best || apply_operator(beats, key, best->key).truthy()) best = {key, item};
  }
  return best ? best->value : no_such_item();
}

Value reverse_filter(const Value& self, const Arguments& /*args*/) {
  if (self.is_string()) return get_slice(self, {}, {}, -1);
  Items items = items_of(self);
  std::ranges::reverse(items);
  // What cannot be read backwards becomes a list.
  return self.object() != nullptr ? Value::list(std::move(items)) : generate(std::move(items));
}

/// Keeps the items for which the test gives `wanted`. Without a test, their truth decides.
Value keep_items(const Value& self, const Value& path, const Arguments& args, bool wanted) {
  const Builtin* const test = args.positional.empty() ? nullptr : &test_named(args[0].as_view());
  return Sandbox::make<Generator>([=, rest = without_first(args, test != nullptr ? 1 : 0),
                                   next = iterate_if_true(self)]() -> std::optional<Value> {
    while (std::optional<Value> item = next()) {
      const Value subject = follow_path(*item, path);
      if ((test != nullptr ? (*test)(subject, rest) : subject).truthy() == wanted) return item;
    }
    return std::nullopt;
  });
}

template <bool wanted>
Value select_filter(const Value& self, const Arguments& args) {
  return keep_items(self, {}, args, wanted);
}

template <bool wanted>
Value selectattr_filter(const Value& self, const Arguments& args) {
  if (args.positional.empty()) throw error("selectattr and rejectattr need an attribute");
  return keep_items(self, args[0], without_first(args, 1), wanted);
}

Value slice_filter(const Value& self, const Arguments& args) {
  const Items items = items_of(self);
  const std::int64_t count = args[0].as_index();
  if (count == 0) throw error("slice cannot make zero slices");
  Items columns;
  auto begin = items.begin();
  for (std::int64_t column = 0; column < count; ++column) {
    const bool longer = column < std::ssize(items) % count;
    const auto end = begin + (std::ssize(items) / count) + (longer ? 1 : 0);
    Items part(std::exchange(begin, end), end);
    if (!longer && !args[1].is_none()) part.push_back(args[1]);
    columns.push_back(Value::list(std::move(part)));
  }
  return generate(std::move(columns));
}

Value sort_filter(const Value& self, const Arguments& args) {
  Items paths = {args[2]};
  if (args[2].is_string()) {
    const Text comma(",");
    const Texts parts = split(args[2].as_text(), &comma, kUnlimited, Side::left);
    paths.assign(parts.begin(), parts.end());
  }
  return values_of(sort_by(self, args[0].truthy(), [&](const Value& item) {
    Items key;
    for (const Value& path : paths) key.push_back(comparison_key(follow_path(item, path), args[1]));
    return Value::list(std::move(key));
  }));
}

Value sum_filter(const Value& self, const Arguments& args) {
  Value total = args[1];
  for (const Value& item : items_of(self)) {
    total = apply_operator(Operator::add, total, follow_path(item, args[0]));
  }
  return total;
}

Value unique_filter(const Value& self, const Arguments& args) {
  Dict firsts;
  for (const Value& item : items_of(self)) {
    const Value key = comparison_key(follow_path(item, args[1]), args[0]);
    if (firsts.find(key) == nullptr) firsts.set(key, item);
  }
  return generate(items_of(values_of(firsts.entries())));
}

constexpr auto kSequenceFilters = std::to_array<Builtin>({
    {"batch", "linecount, fill_with=none", batch_filter},
    {"count", "", length_filter},
    {"dictsort", "case_sensitive=false, by='key', reverse=false", dictsort_filter},
    {"first", "", first_filter},
    {"groupby", "attribute, default=none, case_sensitive=false", groupby_filter},
    {"items", "", items_filter},
    {"join", "d='', attribute=none", join_filter},
    {"last", "", last_filter},
    {"length", "", length_filter},
    {"list", "", list_filter},
    {"map", "*", map_filter},
    {"max", "case_sensitive=false, attribute=none", extreme_filter<Operator::greater>},
    {"min", "case_sensitive=false, attribute=none", extreme_filter<Operator::less>},
    {"reject", "*", select_filter<false>},
    {"rejectattr", "*", selectattr_filter<false>},
    {"reverse", "", reverse_filter},
    {"select", "*", select_filter<true>},
    {"selectattr", "*", selectattr_filter<true>},
    {"slice", "slices, fill_with=none", slice_filter},
    {"sort", "reverse=false, case_sensitive=false, attribute=none", sort_filter},
    {"sum", "attribute=none, start=0", sum_filter},
    {"unique", "case_sensitive=false, attribute=none", unique_filter},
});

}  // namespace

std::span<const Builtin> sequence_filters() {
  return kSequenceFilters;
}

}  // namespace kbit::jinja
