// The automaton of an object passes its named members in order, and then reads any others. Its
// state is the number of members so far, and the exclusions that the object has yet to escape.
#include <algorithm>
#include <cstdint>
#include <iterator>
#include <map>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "engine/grammar/schema/compiler.h"
#include "engine/grammar/schema/members.h"

namespace kbit::grammar {
namespace {

class ObjectBuilder {
 public:
  ObjectBuilder(SchemaCompiler& compiler, Place place, ObjectPlan plan)
      : compiler_(compiler),
        notation_(compiler.notation()),
        g_(notation_.grammar()),
        place_(place),
        plan_(std::move(plan)),
        counted_(plan_.property_count.min) {
    const std::int64_t named = std::ssize(plan_.named);
    const bool has_others = !plan_.others.empty();
    if (plan_.property_count.max < (has_others ? Count::kUnlimited : named)) counted_ = named;
    if (has_others && place == Place::unique_item) counted_ = std::max<std::int64_t>(counted_, 1);
    for (const ObjectPlan::Exclusion& exclusion : plan_.exclusions) {
      const Count count = exclusion.property_count;
      counted_ = std::max(counted_, count.is_limited() ? count.max + 1 : count.min);
    }
    const std::int64_t required = std::ranges::count_if(plan_.named, &NamedMember::is_required);
    if (has_others) needed_others_ = plan_.property_count.min - required;
  }

  void add_to(Rule rule) {
    if (needed_others_ > 1) add_probe();
    const Node opened = notation_.open(rule.start, '{', place_, marked(marks::kStartsItem));
    ExclusionIds all(plan_.exclusions.size());
    std::iota(all.begin(), all.end(), 0);
    Layer layer{{{0, std::move(all)}, {notation_.add_space(opened, place_), opened}}};
    for (size_t i = 0; i < plan_.named.size(); ++i) layer = after_named(layer, i);

    const Node complete = g_.new_node();
    for (const auto& [state, nodes] : layer) {
      const auto is_escaped = [&, count = state.first](size_t id) {
        return !plan_.exclusions[id].property_count.holds(count);
      };
      if (state.first >= plan_.property_count.min && std::ranges::all_of(state.second, is_escaped))
        g_.link(nodes.may_close, complete);
      add_others(nodes.may_continue, complete, state);
    }
    g_.link(notation_.close(complete, '}', place_), rule.end());
  }

 private:
  using State = std::pair<std::int64_t, ExclusionIds>;
  struct Nodes {
    /// One node after a comma serves all members that may come next, which keeps the matcher quick.
    Node may_continue;
    Node may_close;
  };
  using Layer = std::map<State, Nodes>;

  /// A key that is written twice counts once, so keys must be distinct to reach a minimum.
  Marks marked(Marks item_marks) const { return needed_others_ > 1 ? item_marks : 0; }

  Node add_comma(Node from) { return notation_.separate(from, place_, marked(marks::kStartsItem)); }

  Node add_value(Node from, const Demand& value) {
    const Rule rule = compiler_.rule_for(value, notation_.place_within(place_));
    return notation_.end_member(g_.call(from, rule), place_);
  }

  /// Returns the nodes of the state that follows `state`, or null if no object can complete it.
  const Nodes* successor(Layer& next, size_t passed, const State& state, int added,
                         const ExclusionIds& escaped) {
    notation_.budget().spend(2 + state.second.size());
    if (state.first + added > plan_.property_count.max) return nullptr;
    State after{std::min(state.first + added, counted_), {}};
    std::ranges::set_difference(state.second, escaped, std::back_inserter(after.second));
    for (const size_t id : after.second) {
      const auto& [count, end_of_chances] = plan_.exclusions[id];
      const auto escapes = [&](const OtherMembers& one) {
        return one.excluded_value[id] != nullptr;
      };
      if (passed >= end_of_chances && count == Count{} &&
          std::ranges::none_of(plan_.others, escapes))
        return nullptr;
    }
    const auto [entry, is_new] = next.try_emplace(std::move(after));
    if (is_new) entry->second = {g_.new_node(), g_.new_node()};
    return &entry->second;
  }

  Layer after_named(const Layer& layer, size_t index) {
    const NamedMember& member = plan_.named[index];
    Layer next;
    for (const auto& [state, nodes] : layer) {
      if (!member.is_required) {
        if (const Nodes* skipped = successor(next, index + 1, state, 0, member.escaped_if_absent)) {
          g_.link(nodes.may_continue, skipped->may_continue);
          g_.link(nodes.may_close, skipped->may_close);
        }
      }
      const Nodes* plain = nullptr;
      Node keyed = -1;
      for (const auto& [value, escaped] : member.variants) {
        const Nodes* written = successor(next, index + 1, state, 1, escaped);
        // A variant is of no use if it escapes no more than the plain value does.
        if (written == nullptr || written == plain) continue;
        if (value.none_of.empty()) plain = written;
        if (keyed < 0) keyed = g_.call(nodes.may_continue, notation_.key_rule(member.name, place_));
        const Node ended = add_value(keyed, value);
        g_.link(ended, written->may_close);
        g_.link(add_comma(ended), written->may_continue);
      }
    }
    return next;
  }

  /// Returns a rule for one of the other members, whose value escapes the exclusions `pending`.
  Rule other_member_rule(const ExclusionIds& pending) {
    const auto [entry, is_new] = other_members_.try_emplace(pending);
    if (!is_new) return entry->second;
    const Rule rule = entry->second = g_.new_rule();
    for (const OtherMembers& others : plan_.others) {
      Demand value = others.value;
      for (const size_t id : pending) value.none_of.push_back(others.excluded_value[id]);
      if (std::ranges::count(value.none_of, nullptr) > 0) continue;
      const Node keyed = g_.new_node();
      for (const Strings& keys : others.keys)
        g_.call(rule.start, keyed, notation_.key_rule(keys, place_, marked(marks::kEndsItem)));
      g_.link(add_value(keyed, value), rule.end());
    }
    return rule;
  }

  void add_others(Node from, Node to, const State& state) {
    Count count = plan_.property_count.after(state.first) & Count{1};
    // Members in another order would be another spelling of the same object.
    if (place_ == Place::unique_item) count = count & Count{0, state.first == 0 ? 1 : 0};
    if (plan_.others.empty() || count.is_empty()) return;
    const Rule any = other_member_rule({});
    const Rule further = g_.new_rule();
    if (state.second.empty()) {
      g_.call(add_comma(further.start), further.end(), any);
      return g_.link(g_.repeat(g_.call(from, any), further, count.after(1)), to);
    }
    // The member that escapes comes last, where none with the same key can replace it.
    g_.link(add_comma(g_.call(further.start, any)), further.end());
    g_.call(g_.repeat(from, further, count.after(1)), to, other_member_rule(state.second));
  }

  void add_probe() {
    if (place_ == Place::arguments || place_ == Place::unique_item) {
      throw error(
          "the schema keyword 'minProperties' is not enforced for unlisted properties of a tool's "
          "arguments or of unique items")
          .cure("list the properties, and name them in 'required'");
    }
    const Rule probe = g_.new_rule();
    const Rule further = g_.new_rule();
    const Rule any = other_member_rule({});
    g_.call(add_comma(further.start), further.end(), any);
    const Node first = g_.call(notation_.open(probe.start, '{', place_, marks::kStartsItem), any);
    g_.link(g_.repeat(first, further, {needed_others_ - 1, needed_others_ - 1}), probe.end());
    g_.add_probe(probe);
  }

  SchemaCompiler& compiler_;
  Notation& notation_;
  Grammar& g_;
  Place place_;
  ObjectPlan plan_;
  /// Counts of members from this one on are all alike.
  std::int64_t counted_;
  /// How many other members an object may need to reach its minimum.
  std::int64_t needed_others_ = 0;
  std::map<ExclusionIds, Rule> other_members_;
};

}  // namespace

void add_objects(SchemaCompiler& compiler, Rule rule, Place place, const Case& whole) {
  ObjectBuilder(compiler, place, plan_object(compiler, whole, place)).add_to(rule);
}

}  // namespace kbit::grammar
