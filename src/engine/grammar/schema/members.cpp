#include "engine/grammar/schema/members.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "engine/grammar/schema/scalars.h"

namespace kbit::grammar {
namespace {

class ObjectPlanner {
 public:
  ObjectPlanner(SchemaCompiler& compiler, const Case& whole)
      : notation_(compiler.notation()),
        budget_(notation_.budget()),
        cases_(compiler.cases()),
        validator_(cases_.validator()),
        parts_(whole.parts),
        exclusions_(whole.exclusions_for(json_types::kObject)) {}

  ObjectPlan plan(Place place) {
    for (const Subschema* part : parts_) {
      plan_.property_count = plan_.property_count & part->property_count;
      for (const std::string_view name : part->property_order) note(name, false);
    }
    for (const Subschema* part : parts_) {
      for (const std::string_view name : part->required) note(name, true);
    }
    const bool is_open = allows_any_name();
    for (const Subschemas* exclusion : exclusions_) note_names_of(*exclusion, is_open);
    std::erase_if(exclusions_, [&](const Subschemas* one) { return is_always_escaped(*one); });
    notation_.order_keys(names_, place);

    for (const Subschemas* exclusion : exclusions_) {
      Count& count = plan_.exclusions.emplace_back().property_count;
      for (const Subschema* part : *exclusion) {
        refuse_excluded_list(*part, json_types::kObject);
        count = count & part->property_count;
      }
    }
    for (const std::string_view name : names_) add_named(name);
    add_others(is_open);
    return std::move(plan_);
  }

 private:
  void note(std::string_view name, bool is_required) {
    budget_.spend_on_text(name.size());
    const auto [entry, is_new] = is_required_.try_emplace(name, is_required);
    if (is_new) names_.push_back(name);
    entry->second = entry->second || is_required;
  }

  /// Whether there are members whose names are neither listed nor match a pattern.
  bool allows_any_name() const {
    bool is_mentioned = false;
    bool is_described = false;
    for (const Subschema* part : parts_) {
      const Subschema* additional = part->additional_properties;
      if (additional != nullptr && additional->types == 0 && part->pattern_properties.empty())
        return false;
      if (additional == nullptr || additional->types == 0) continue;
      is_mentioned = true;
      is_described = is_described || !additional->accepts_all();
    }
    if (is_described || plan_.property_count.min > std::ssize(names_)) return true;
    const auto names_members = [](const Subschema* part) {
      return part->lists_properties || !part->pattern_properties.empty();
    };
    return names_.empty() && (is_mentioned || std::ranges::none_of(parts_, names_members));
  }

  Demand value_of(std::string_view name) {
    Demand value;
    for (const Subschema* part : parts_) {
      for (const Subschema* schema : validator_.property_schemas(*part, name))
        value.all_of.push_back(schema);
    }
    return value;
  }

  /// The schemas of an exclusion that the value of a member could violate.
  Subschemas violable(const Subschemas& exclusion, std::string_view name, const Demand& value) {
    Subschemas found;
    for (const Subschema* part : exclusion) {
      for (const Subschema* schema : validator_.property_schemas(*part, name)) {
        if (!cases_.is_empty({value.all_of, {schema}})) found.push_back(schema);
      }
    }
    return found;
  }

  bool is_escaped_by_presence(const Subschemas& exclusion, std::string_view name,
                              const Demand& value) {
    Demand both = value;
    for (const Subschema* part : exclusion) {
      if (!validator_.accepts_name(*part, name)) return true;
      for (const Subschema* schema : validator_.property_schemas(*part, name))
        both.all_of.push_back(schema);
    }
    return both.all_of.size() > value.all_of.size() && cases_.is_empty(std::move(both));
  }

  bool is_escaped_by_absence(const Subschemas& exclusion, std::string_view name) {
    return std::ranges::any_of(exclusion, [&](const Subschema* part) {
      budget_.spend(1 + part->required.size() / 8);
      return std::ranges::count(part->required, name) > 0;
    });
  }

  bool requires_unlisted_name(const Subschemas& exclusion) {
    return std::ranges::any_of(exclusion, [&](const Subschema* part) {
      budget_.spend(part->required.size());
      return std::ranges::any_of(
          part->required, [&](std::string_view name) { return !is_required_.contains(name); });
    });
  }

  bool is_always_escaped(const Subschemas& exclusion) {
    return requires_unlisted_name(exclusion) ||
           std::ranges::any_of(is_required_, [&](const auto& entry) {
             return entry.second &&
                    is_escaped_by_presence(exclusion, entry.first, value_of(entry.first));
           });
  }

  /// Lists the names of an exclusion that an object may need, and keeps all of its names out of the
  /// other members.
  void note_names_of(const Subschemas& exclusion, bool is_open) {
    for (const Subschema* part : exclusion) {
      budget_.spend(part->required.size() + part->property_order.size());
      reserved_.insert(part->required.begin(), part->required.end());
      reserved_.insert(part->property_order.begin(), part->property_order.end());
      if (!is_open) continue;
      for (const std::string_view name : part->required) note(name, false);
    }
    if (requires_unlisted_name(exclusion)) return;
    const bool needs_names = is_open || std::ranges::none_of(is_required_, [&](const auto& entry) {
                               const auto& [name, is_required] = entry;
                               return (!is_required && is_escaped_by_absence(exclusion, name)) ||
                                      !violable(exclusion, name, value_of(name)).empty();
                             });
    for (const Subschema* part : exclusion) {
      for (const std::string_view name : part->property_order) {
        // A property that another depends on is excluded with the schema `false`.
        if (needs_names || part->properties.at(name)->types == 0) note(name, false);
      }
    }
  }

  void add_named(std::string_view name) {
    NamedMember& member = plan_.named.emplace_back(NamedMember{name, is_required_[name]});
    const Demand value = value_of(name);
    ExclusionIds by_presence;
    std::vector<std::pair<const Subschema*, ExclusionIds>> by_value;
    for (size_t id = 0; id < exclusions_.size(); ++id) {
      const Subschemas& exclusion = *exclusions_[id];
      const auto escapes = [&](ExclusionIds& ids) {
        ids.push_back(id);
        plan_.exclusions[id].end_of_chances = plan_.named.size();
      };
      if (!member.is_required && is_escaped_by_absence(exclusion, name))
        escapes(member.escaped_if_absent);
      if (is_escaped_by_presence(exclusion, name, value)) {
        escapes(by_presence);
        continue;
      }
      for (const Subschema* schema : violable(exclusion, name, value)) {
        const auto same =
            std::ranges::find(by_value, schema, [](const auto& e) { return e.first; });
        escapes(same != by_value.end() ? same->second
                                       : by_value.emplace_back(schema, ExclusionIds()).second);
      }
    }
    const auto accepts = [&](const Subschema* part) {
      return validator_.accepts_name(*part, name);
    };
    if (!std::ranges::all_of(parts_, accepts)) return;
    for (const std::vector<size_t>& subset : usual_subsets(by_value.size())) {
      Demand narrowed = value;
      std::set<size_t> escaped(by_presence.begin(), by_presence.end());
      for (const size_t i : subset) {
        narrowed.none_of.push_back(by_value[i].first);
        escaped.insert(by_value[i].second.begin(), by_value[i].second.end());
      }
      budget_.spend(escaped.size());
      member.variants.push_back({std::move(narrowed), {escaped.begin(), escaped.end()}});
    }
  }

  /// The names that `propertyNames` allows, apart from the listed ones.
  std::vector<Strings> other_names() {
    StringSets& sets = notation_.sets();
    Demand demand;
    for (const Subschema* part : parts_) {
      if (part->property_names != nullptr) demand.all_of.push_back(part->property_names);
    }
    std::vector<Strings> found;
    cases_.split(demand, json_types::kString, [&](const Case& whole) {
      if (whole.lister() != nullptr) {
        found.push_back({listed_strings(cases_.listed_values(whole), sets)});
      } else {
        for (const Strings& strings : strings_of(whole, sets, budget_)) found.push_back(strings);
      }
    });
    return found;
  }

  void add_others(bool is_open) {
    using enum StringSets::Reading;
    StringSets& sets = notation_.sets();
    std::vector<std::string_view> patterns;
    const auto note_patterns = [&](const Subschemas& schemas) {
      for (const Subschema* schema : schemas) {
        for (const auto& [pattern, value] : schema->pattern_properties) {
          budget_.spend(1 + patterns.size());
          if (std::ranges::count(patterns, pattern) == 0) patterns.push_back(pattern);
        }
      }
    };
    note_patterns(parts_);
    const size_t own_patterns = patterns.size();
    if (!is_open && patterns.empty()) return;
    for (const Subschemas* exclusion : exclusions_) note_patterns(*exclusion);
    reserved_.insert(names_.begin(), names_.end());
    const std::vector<Strings> allowed = other_names();

    for (const std::vector<size_t>& subset : usual_subsets(patterns.size())) {
      if (!is_open && (subset.empty() || subset[0] >= own_patterns)) continue;
      const auto matches = [&](std::string_view pattern) {
        budget_.spend(1);
        return std::ranges::any_of(subset, [&](size_t i) { return patterns[i] == pattern; });
      };
      OtherMembers others;
      for (const Subschema* part : parts_) {
        for (const Subschema* schema : unlisted_property_schemas(*part, matches))
          others.value.all_of.push_back(schema);
      }
      if (cases_.is_empty(others.value)) continue;
      StringSets::Id keys = StringSets::kAnything;
      for (const std::string_view pattern : patterns) {
        keys = sets.both(keys, matches(pattern) ? sets.matching(pattern)
                                                : sets.all_but(sets.matching(pattern, possible)));
      }
      if (sets.automaton(keys).empty()) continue;
      std::vector<std::string_view> taken(reserved_.begin(), reserved_.end());
      std::erase_if(taken, [&](std::string_view name) { return !sets.contains(keys, name); });
      if (!taken.empty()) keys = sets.both(keys, sets.all_but(sets.listed(taken)));
      for (const Strings& names : allowed)
        others.keys.push_back({sets.both(keys, names.set), names.length});
      for (const Subschemas* exclusion : exclusions_) {
        const Subschema*& excluded = others.excluded_value.emplace_back();
        for (const Subschema* part : *exclusion) {
          for (const Subschema* schema : unlisted_property_schemas(*part, matches)) {
            if (excluded == nullptr && !schema->accepts_all()) excluded = schema;
          }
        }
      }
      plan_.others.push_back(std::move(others));
    }
  }

  Notation& notation_;
  WorkBudget& budget_;
  CaseSplitter& cases_;
  Validator& validator_;
  const Subschemas& parts_;
  std::vector<const Subschemas*> exclusions_;
  std::vector<std::string_view> names_;
  std::map<std::string_view, bool> is_required_;
  std::set<std::string_view> reserved_;
  ObjectPlan plan_;
};

}  // namespace

ObjectPlan plan_object(SchemaCompiler& compiler, const Case& whole, Place place) {
  return ObjectPlanner(compiler, whole).plan(place);
}

}  // namespace kbit::grammar
