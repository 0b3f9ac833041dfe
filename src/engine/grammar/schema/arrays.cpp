// The automaton of an array reads an item at a time. Its state is the index, and for each
// `contains` the number of matching items so far.
#include <algorithm>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "base/error.h"
#include "engine/grammar/schema/compiler.h"

namespace kbit::grammar {
namespace {

/// Limits how many items, from the index `first` on, are valid under `schema`, or are invalid.
struct Containment {
  bool operator==(const Containment&) const = default;

  const Subschema* schema;
  bool counts_valid;
  Count count;
  std::int64_t first = 0;
};

/// A set of arrays, apart from the schemas of the items that all of them satisfy.
struct Arrays {
  bool operator==(const Arrays&) const = default;

  Count count;
  std::vector<Containment> containments;
  /// An index, and a schema that the item there violates.
  std::vector<std::pair<std::int64_t, const Subschema*>> violated;
};

/// Arrays that violate `uniqueItems` alone are left out.
std::vector<Arrays> violating_arrays(const Arrays& arrays, const Subschema& schema) {
  refuse_excluded_list(schema, json_types::kArray);
  std::vector<Arrays> found;
  const auto add = [&](Count count, const auto& change) {
    if ((arrays.count & count).is_empty()) return;
    found.push_back(arrays);
    found.back().count = arrays.count & count;
    change(found.back());
  };
  const auto add_containing = [&](const Containment& containment) {
    if (containment.count.is_empty()) return;
    add({containment.first + containment.count.min},
        [&](Arrays& some) { some.containments.push_back(containment); });
  };
  for (const Count outside : {schema.item_count.below(), schema.item_count.above()})
    add(outside, [](Arrays&) {});
  for (std::int64_t i = 0; i < std::ssize(schema.prefix_items); ++i)
    add({i + 1}, [&](Arrays& some) { some.violated.emplace_back(i, schema.prefix_items[i]); });
  if (schema.items != nullptr && !schema.items->accepts_all())
    add_containing({schema.items, false, {1}, std::ssize(schema.prefix_items)});
  if (schema.contains != nullptr) {
    add_containing({schema.contains, true, schema.contains_count.below()});
    add_containing({schema.contains, true, schema.contains_count.above()});
  }
  return found;
}

class ArrayBuilder {
 public:
  ArrayBuilder(SchemaCompiler& compiler, Place place, const Subschemas& parts, const Arrays& arrays)
      : compiler_(compiler),
        notation_(compiler.notation()),
        g_(notation_.grammar()),
        parts_(parts),
        arrays_(arrays),
        is_unique_(arrays.count.max > 1 &&
                   std::ranges::any_of(parts, &Subschema::has_unique_items)),
        place_(is_unique_ ? Place::unique_item : notation_.place_within(place)) {
    for (const Subschema* part : parts) prefix_ = std::max(prefix_, std::ssize(part->prefix_items));
    for (const auto& [index, schema] : arrays.violated) prefix_ = std::max(prefix_, index + 1);
    for (const Containment& containment : arrays.containments)
      prefix_ = std::max(prefix_, containment.first);
  }

  void add_to(Rule rule) {
    if (is_unique_) check_unique();
    const Node opened = notation_.open(rule.start, '[', place_, marked(marks::kStartsItem));
    const State start{0, std::vector<std::int64_t>(arrays_.containments.size())};
    if (may_end(start)) g_.link(notation_.close(opened, ']', place_), rule.end());
    enough_ = g_.new_node();
    g_.link(notation_.close(enough_, ']', place_, marked(marks::kEndsItem)), rule.end());
    add_item(notation_.add_space(opened, place_), start);
    while (!open_.empty()) {
      const auto next = open_.back();
      open_.pop_back();
      continue_after(next->first, next->second);
    }
  }

 private:
  using State = std::pair<std::int64_t, std::vector<std::int64_t>>;

  Marks marked(Marks item_marks) const { return is_unique_ ? item_marks : 0; }

  /// Refuses the arrays in which earlier items could use up all values that a later one may have.
  void check_unique() {
    const bool has_prefix = prefix_ > 0 && (arrays_.count.min > 1 || !arrays_.containments.empty());
    const auto is_counted = [](const Containment& containment) {
      return containment.count.min > 1 || containment.count.is_limited();
    };
    if (has_prefix || std::ranges::any_of(arrays_.containments, is_counted)) {
      throw error(
          "the schema keyword 'uniqueItems' is not enforced beside minContains, maxContains or "
          "required prefixItems")
          .cure("remove it, and check that part of the answer yourself");
    }
    if (arrays_.count.min <= 1) return;
    const Rule probe = g_.new_rule();
    const Node opened = notation_.open(probe.start, '[', place_, marks::kStartsItem);
    const Node first = g_.call(opened, compiler_.rule_for(demand_at(0), place_));
    const Node last = add_tail(first, {arrays_.count.min - 1, arrays_.count.min - 1});
    g_.link(notation_.close(last, ']', place_, marks::kEndsItem), probe.end());
    g_.add_probe(probe);
  }

  Demand demand_at(std::int64_t index) const {
    Demand demand;
    for (const Subschema* part : parts_) {
      const bool is_prefix = index < std::ssize(part->prefix_items);
      if (const Subschema* item = is_prefix ? part->prefix_items[index] : part->items)
        demand.all_of.push_back(item);
    }
    for (const auto& [at, schema] : arrays_.violated) {
      if (at == index) demand.none_of.push_back(schema);
    }
    return demand;
  }

  bool has_enough_matches(const State& state) const {
    return std::ranges::equal(state.second, arrays_.containments,
                              [](std::int64_t found, const Containment& containment) {
                                return found >= containment.count.min;
                              });
  }

  bool may_end(const State& state) const {
    return state.first >= arrays_.count.min && has_enough_matches(state);
  }

  Node add_comma(Node from) {
    return notation_.separate(from, place_, marked(marks::kEndsItem | marks::kStartsItem));
  }

  /// Matches further items that all have the same schema, each after a comma.
  Node add_tail(Node from, Count count) {
    if (count.max == 0) return from;
    const Rule further = g_.new_rule();
    g_.call(add_comma(further.start), further.end(),
            compiler_.rule_for(demand_at(prefix_), place_));
    return g_.repeat(from, further, count);
  }

  void continue_after(const State& state, Node node) {
    const auto is_limited = [](const Containment& one) { return one.count.is_limited(); };
    if (state.first >= prefix_ && has_enough_matches(state) &&
        std::ranges::none_of(arrays_.containments, is_limited)) {
      return g_.link(add_tail(node, arrays_.count.after(state.first)), enough_);
    }
    if (may_end(state)) g_.link(node, enough_);
    add_item(add_comma(node), state);
  }

  void add_item(Node from, const State& state) {
    const auto& [index, found] = state;
    if (index >= arrays_.count.max) return;
    // Without a maximum, the indices after the prefix and the minimum are all alike.
    const bool is_alike =
        !arrays_.count.is_limited() && index >= std::max(prefix_, arrays_.count.min);
    for (const std::vector<size_t>& matched : usual_subsets(found.size())) {
      notation_.budget().spend(4 + found.size() + parts_.size());
      Demand demand = demand_at(index);
      State next{is_alike ? index : index + 1, found};
      bool is_possible = true;
      for (size_t i = 0; i < found.size(); ++i) {
        const auto& [schema, counts_valid, count, first] = arrays_.containments[i];
        const bool is_matched = std::ranges::binary_search(matched, i);
        if (is_matched) {
          const std::int64_t most = count.is_limited() ? count.max : count.min;
          is_possible = is_possible && index >= first && next.second[i] < most;
          ++next.second[i];
        }
        if (is_matched || count.is_limited())
          (is_matched == counts_valid ? demand.all_of : demand.none_of).push_back(schema);
      }
      if (!is_possible) continue;
      const auto [entry, is_new] = nodes_.try_emplace(std::move(next));
      if (is_new) {
        entry->second = g_.new_node();
        open_.push_back(entry);
      }
      g_.call(from, entry->second, compiler_.rule_for(std::move(demand), place_));
    }
  }

  SchemaCompiler& compiler_;
  Notation& notation_;
  Grammar& g_;
  const Subschemas& parts_;
  const Arrays& arrays_;
  bool is_unique_;
  /// The place of the items.
  Place place_;
  /// The items from this index on have the same schemas.
  std::int64_t prefix_ = 0;
  /// The node after the last item.
  Node enough_ = 0;
  /// The node after an item, for each state.
  std::map<State, Node> nodes_;
  std::vector<std::map<State, Node>::iterator> open_;
};

}  // namespace

void add_arrays(SchemaCompiler& compiler, Rule rule, Place place, const Case& whole) {
  Arrays arrays;
  for (const Subschema* part : whole.parts) {
    arrays.count = arrays.count & part->item_count;
    if (part->contains != nullptr)
      arrays.containments.push_back({part->contains, true, part->contains_count});
  }
  for (const Arrays& some : excluding(arrays, whole.exclusions_for(json_types::kArray),
                                      compiler.notation().budget(), violating_arrays)) {
    if (!some.count.is_empty()) ArrayBuilder(compiler, place, whole.parts, some).add_to(rule);
  }
}

}  // namespace kbit::grammar
