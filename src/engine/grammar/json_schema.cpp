#include "engine/grammar/json_schema.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <set>
#include <string>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_numbers.h"
#include "engine/grammar/matcher.h"
#include "engine/grammar/regex.h"
#include "engine/grammar/schema_keywords.h"

namespace kbit::grammar {
namespace {

/// Schemas that a value must satisfy all at once.
using Schemas = std::vector<const Json*>;

Schemas values_of(const Schemas& schemas, const char* keyword) {
  Schemas values;
  for (const Json* schema : schemas) {
    if (const Json* value = keyword_of(*schema, keyword)) values.push_back(value);
  }
  return values;
}

std::pair<std::int64_t, std::int64_t> count_limits(const Schemas& schemas, const char* min_keyword,
                                                   const char* max_keyword) {
  double min_count = 0;
  double max_count = Regex::kUnlimited;
  for (const Json* v : values_of(schemas, min_keyword))
    min_count = std::max(min_count, v->get<double>());
  for (const Json* v : values_of(schemas, max_keyword))
    max_count = std::min(max_count, v->get<double>());
  return {static_cast<std::int64_t>(std::min<double>(min_count, Regex::kUnlimited)),
          static_cast<std::int64_t>(max_count)};
}

Interval interval_of(const Schemas& schemas) {
  Interval interval;
  const auto narrow = [&](Interval::Bound& bound, int sign, const char* keyword, bool excludes) {
    for (const Json* given : values_of(schemas, keyword)) {
      const long double value = number_of(*given).value_or(0);
      if (sign * value > sign * bound.value || (value == bound.value && excludes))
        bound = {value, excludes};
    }
  };
  narrow(interval.low, 1, "minimum", false);
  narrow(interval.low, 1, "exclusiveMinimum", true);
  narrow(interval.high, -1, "maximum", false);
  narrow(interval.high, -1, "exclusiveMaximum", true);
  return interval;
}

using NumbersByText = std::map<std::string, long double>;

/// Collects the numbers in `value` that `add_number` may be unable to write as they are spelled.
void find_unusual_numbers(const Json& value, NumbersByText& found) {
  constexpr long double kShortIntegers = 1e15L;
  if (value.is_structured()) {
    for (const Json& member : value) find_unusual_numbers(member, found);
  } else if (const std::optional<long double> number = number_of(value)) {
    if (!value.is_number_integer() || std::abs(*number) >= kShortIntegers)
      found.emplace(dump_json(value), *number);
  }
}

class SchemaCompiler {
 public:
  SchemaCompiler(Notation& notation, const Json& root)
      : notation_(notation), g_(notation.grammar()), root_(root), space_(add_whitespace(g_)) {}

  Rule compile(Schemas schemas) {
    check_reference_bases(root_);
    const Rule rule = rule_for(std::move(schemas), notation_.outer_place());
    // A work list replaces recursion, since a chain of references could overflow the stack.
    while (!pending_.empty()) {
      const auto next = pending_.back();
      pending_.pop_back();
      expand(next->second, next->first.second, {}, next->first.first, {});
    }
    admit_enum_numbers();
    // Inner enums come first, since an object in an enum is checked against them.
    std::for_each(enums_.rbegin(), enums_.rend(), [this](const auto& list) { add_enum(list); });
    return rule;
  }

 private:
  /// A value that must be in each `const` and `enum`, and match `others`, the rule for the
  /// remaining keywords.
  struct EnumConstraint {
    Rule rule;
    Rule others;
    Place place;
    unsigned types;
    Schemas constants;
    Schemas enums;
  };

  void spend(size_t work) {
    constexpr size_t kMaxWork = 2'000'000;
    work_ += work;
    if (work_ > kMaxWork)
      throw error(
          "the schema has too many combinations of anyOf, oneOf and allOf, or too many uses "
          "of long names, values and references")
          .cure("simplify it");
  }

  void spend_on_text(size_t bytes) { spend(bytes / kTextBytesPerWork); }

  Rule rule_for(Schemas schemas, Place place = Place::nested) {
    std::set<const Json*> seen;
    std::erase_if(schemas, [&](const Json* schema) { return !seen.insert(schema).second; });
    const auto [entry, is_new] = rules_.try_emplace({std::move(schemas), place});
    if (is_new) {
      entry->second = g_.new_rule();
      pending_.push_back(entry);
    }
    return entry->second;
  }

  /// Moves `open` schemas to `flat`, with all that they refer to, and then tries each branch of the
  /// `choices` that they bring.
  void expand(Rule rule, Place place, Schemas flat, Schemas open, Schemas choices) {
    constexpr size_t kMaxSchemas = 200;
    for (size_t i = 0; i < open.size(); ++i) {
      const Json& schema = *open[i];
      if (flat.size() == kMaxSchemas) {
        throw error("the schema keywords '$ref' and 'allOf' put more than {} schemas on one value",
                    kMaxSchemas)
            .cure("let a schema refer to itself only through properties or items");
      }
      spend(1 + schema.size());
      check_keywords(schema);
      if (schema == false) return;
      flat.push_back(&schema);
      if (const Json* reference = keyword_of(schema, "$ref")) {
        spend_on_text(reference->get_ref<const std::string&>().size());
        open.push_back(&resolve_reference(root_, *reference));
      }
      if (const Json* all = keyword_of(schema, "allOf")) {
        for (const Json& part : *all) open.push_back(&part);
      }
      if (const Json* any = keyword_of(schema, "anyOf")) choices.push_back(any);
      if (const Json* one = keyword_of(schema, "oneOf")) {
        require_exclusive(*one);
        choices.push_back(one);
      }
    }
    if (choices.empty()) return add_value(rule, place, flat);
    const Json& branches = *choices.back();
    choices.pop_back();
    for (const Json& branch : branches) expand(rule, place, flat, {&branch}, choices);
  }

  void require_exclusive(const Json& branches) {
    const auto meter = [this](size_t bytes) { spend_on_text(bytes); };
    if (exclusive_.insert(&branches).second && !are_exclusive(root_, branches, meter)) {
      throw error("the schema keyword 'oneOf' is not enforced for branches that may overlap")
          .cure("use anyOf, or give each branch its own type or required constant");
    }
  }

  void add_value(Rule rule, Place place, const Schemas& schemas) {
    spend(schemas.size());
    unsigned types = json_types::kAll;
    for (const Json* type : values_of(schemas, "type")) spend(type->is_array() ? type->size() : 0);
    for (const Json* schema : schemas) types &= types_of(*schema);
    EnumConstraint constraint{
        rule, {}, place, types, values_of(schemas, "const"), values_of(schemas, "enum")};
    if (!constraint.constants.empty() || !constraint.enums.empty()) {
      rule = constraint.others = g_.new_rule();
      enums_.push_back(std::move(constraint));
    } else if (types == json_types::kAll && !values_of(schemas, "properties").empty()) {
      // Any other value would be valid too, but is not what the author had in mind.
      types = json_types::kObject;
    }
    const auto has = [&](unsigned type) { return (types & type) != 0; };
    const auto add_constant = [&](const Json& value) {
      g_.one_of(rule.start, rule.end(), notation_.spellings(value, place));
    };
    if (has(json_types::kNull)) add_constant(nullptr);
    if (has(json_types::kBoolean)) std::ranges::for_each(std::array{true, false}, add_constant);
    if (place == Place::bare_parameter) {
      const Rule any_string = notation_.string_rule("", 0, Regex::kUnlimited, place);
      // Any string includes every other text, with or without padding.
      if (has(json_types::kString) && string_rule(schemas, place).start == any_string.start)
        return g_.link(g_.call(rule.start, any_string), rule.end());
      const Rule unpadded = g_.new_rule();
      g_.link(g_.literal(g_.call(rule.start, unpadded), notation_.syntax().padding), rule.end());
      rule = unpadded;
    }
    if (has(json_types::kInteger))
      g_.link(g_.call(rule.start, number_rule(schemas, !has(json_types::kFraction))), rule.end());
    if (has(json_types::kString))
      g_.link(g_.call(rule.start, string_rule(schemas, place)), rule.end());
    if (has(json_types::kArray)) add_array(rule, schemas);
    if (has(json_types::kObject)) add_object(rule, place, schemas);
  }

  /// The rules for numbers limit their digits, which must not rule out a number in an enum.
  void admit_enum_numbers() {
    NumbersByText listed;
    std::set<const Json*> seen;
    for (const EnumConstraint& constraint : enums_) {
      const Json* values =
          constraint.constants.empty() ? constraint.enums[0] : constraint.constants[0];
      if (seen.insert(values).second) find_unusual_numbers(*values, listed);
    }
    if (listed.empty()) return;
    for (const auto& [limits, rule] : numbers_) {
      const auto& [low, excludes_low, high, excludes_high, is_integer] = limits;
      spend(listed.size());
      std::vector<std::string> texts;
      for (const auto& [text, number] : listed) {
        if ((excludes_low ? number > low : number >= low) &&
            (excludes_high ? number < high : number <= high) &&
            (!is_integer || number == std::floor(number))) {
          texts.push_back(text);
        }
      }
      g_.one_of(rule.start, rule.end(), texts);
    }
  }

  void add_enum(const EnumConstraint& constraint) {
    Matcher others(g_, constraint.others);
    const bool is_constant = !constraint.constants.empty();
    std::vector<std::string> texts;
    for (const Json& value :
         is_constant ? Json::array({*constraint.constants[0]}) : *constraint.enums[0]) {
      const Json wanted = comparable(value);
      const auto is_value = [&](const Json* other) { return comparable(*other) == wanted; };
      const auto lists_value = [&](const Json* list) {
        if (!is_constant && list == constraint.enums[0]) return true;
        spend(list->size());
        return std::ranges::any_of(*list, [&](const Json& other) { return is_value(&other); });
      };
      std::vector<std::string> spellings = notation_.spellings(value, constraint.place);
      spend(spellings[0].size() / 4 + 1);
      if ((constraint.types & type_of_value(value)) == 0 ||
          !std::ranges::all_of(constraint.constants, is_value) ||
          !std::ranges::all_of(constraint.enums, lists_value)) {
        continue;
      }
      for (std::string& text : spellings) {
        if (others.would_end_with(text)) texts.push_back(std::move(text));
      }
    }
    g_.one_of(constraint.rule.start, constraint.rule.end(), texts);
  }

  Rule number_rule(const Schemas& schemas, bool is_integer) {
    const auto [low, high] = interval_of(schemas);
    const auto [entry, is_new] = numbers_.try_emplace(
        {low.value, low.is_excluded, high.value, high.is_excluded, is_integer});
    if (is_new) {
      entry->second = g_.new_rule();
      add_number(g_, entry->second.start, entry->second.end(), {low, high}, is_integer);
    }
    return entry->second;
  }

  Rule string_rule(const Schemas& schemas, Place place) {
    const auto [min_count, max_count] = count_limits(schemas, "minLength", "maxLength");
    std::set<std::string_view> patterns;
    for (const Json* pattern : values_of(schemas, "pattern"))
      patterns.insert(pattern->get_ref<const std::string&>());
    for (const Json* format : values_of(schemas, "format"))
      patterns.insert(pattern_of_format(format->get_ref<const std::string&>()));
    if (patterns.size() > 1) {
      throw error("the schema keywords 'pattern' and 'format' are enforced only one at a time")
          .cure("write them as one pattern");
    }
    const std::string_view pattern = patterns.empty() ? "" : *patterns.begin();
    return notation_.string_rule(pattern, min_count, max_count, place);
  }

  Node after_space(Node from, std::string_view text) {
    return g_.call(g_.literal(from, text), space_);
  }

  void close(Node from, std::string_view bracket, Rule rule) {
    g_.link(g_.literal(g_.call(from, space_), bracket), rule.end());
  }

  Rule item_rule(const Schemas& schemas, size_t index) {
    Schemas own;
    for (const Json* schema : schemas) {
      const Json* first = keyword_of(*schema, "prefixItems");
      const Json* item = first != nullptr && index < first->size() ? &(*first)[index]
                                                                   : keyword_of(*schema, "items");
      if (item != nullptr) own.push_back(item);
    }
    return rule_for(std::move(own));
  }

  void add_array(Rule rule, const Schemas& schemas) {
    const auto [min_count, max_count] = count_limits(schemas, "minItems", "maxItems");
    if (min_count > max_count) return;
    // After the first `distinct` items, all have the same schema.
    std::int64_t distinct = std::max<std::int64_t>(min_count, 1);
    for (const Json* first : values_of(schemas, "prefixItems"))
      distinct = std::max<std::int64_t>(distinct, std::ssize(*first));

    if (min_count == 0) g_.link(g_.literal(rule.start, "[]"), rule.end());
    const Node enough = g_.new_node();
    Node at = rule.start;
    const std::int64_t written = max_count == Regex::kUnlimited ? distinct : max_count;
    for (std::int64_t count = 1; count <= written; ++count) {
      at = g_.call(after_space(at, count == 1 ? "[" : ","), item_rule(schemas, count - 1));
      if (count >= min_count) g_.link(at, enough);
    }
    if (max_count == Regex::kUnlimited)
      g_.link(g_.call(after_space(at, ","), item_rule(schemas, written)), at);
    close(enough, "]", rule);
  }

  /// The rule for the value of the property `name`, or with null for an additional property.
  Rule property_rule(const Schemas& schemas, Place place, const std::string* name) {
    Schemas own;
    for (const Json* schema : schemas) {
      const Json* named = keyword_of(*schema, "properties");
      const bool is_named = name != nullptr && named != nullptr && named->contains(*name);
      const Json* value =
          is_named ? &named->at(*name) : keyword_of(*schema, "additionalProperties");
      if (value != nullptr) own.push_back(value);
    }
    return rule_for(std::move(own), notation_.place_within(place));
  }

  /// Matches the property `name`, or with null an additional one, and returns the node after it.
  Node add_member(Node from, const Schemas& schemas, Place place, const std::string* name) {
    const text::ArgumentSyntax& syntax = notation_.syntax();
    if (place == Place::arguments) from = g_.literal(from, syntax.before_key);
    const Node key = name != nullptr ? g_.new_node() : notation_.add_any_key(from, place);
    if (name != nullptr) g_.one_of(from, key, notation_.key_spellings(*name, place));
    const Rule value = property_rule(schemas, place, name);
    if (place == Place::arguments)
      return g_.literal(g_.call(g_.literal(key, syntax.after_key), value), syntax.after_value);
    const Node colon = g_.literal(key, ":");
    const Node before = g_.literal(colon, " ");
    g_.link(colon, before);
    return g_.call(before, value);
  }

  /// Matches `bracket_or_comma`, or between arguments `instead`, and returns a new node after it.
  Node after_punctuation(Node from, Place place, std::string_view bracket_or_comma,
                         std::string_view instead) {
    if (place != Place::arguments) return after_space(from, bracket_or_comma);
    const Node after = g_.new_node();
    g_.link(g_.literal(from, instead), after);
    return after;
  }

  void add_object(Rule rule, Place place, const Schemas& schemas) {
    const std::string& separator = notation_.syntax().separator;
    std::vector<std::string> names;
    std::map<std::string, bool> is_required;
    const auto note = [&](const std::string& name, bool required) {
      spend_on_text(name.size());
      const auto [entry, is_new] = is_required.try_emplace(name, required);
      if (is_new) names.push_back(name);
      entry->second = entry->second || required;
    };
    const Schemas properties = values_of(schemas, "properties");
    for (const Json* named : properties) {
      for (const auto& [name, schema] : named->get_ref<const Json::object_t&>()) note(name, false);
    }
    for (const Json* required : values_of(schemas, "required")) {
      for (const Json& name : *required) note(name.get_ref<const std::string&>(), true);
    }
    notation_.order_keys(names);
    if (std::ranges::none_of(is_required, [](const auto& entry) { return entry.second; }))
      g_.link(g_.literal(rule.start, place == Place::arguments ? "" : "{}"), rule.end());

    // `first` is where the first member may start, and `later` is where some member has ended.
    Node first = after_punctuation(rule.start, place, "{", "");
    Node later = g_.new_node();
    if (names.empty() &&
        (properties.empty() || !values_of(schemas, "additionalProperties").empty())) {
      g_.link(add_member(first, schemas, place, nullptr), later);
      g_.link(after_punctuation(later, place, ",", separator), first);
    }
    // One node after a comma serves all members that may come next, which keeps the matcher quick.
    Node comma = g_.new_node();
    for (const std::string& name : names) {
      const Node key = g_.new_node();
      g_.link(first, key);
      g_.link(comma, key);
      const Node ended = add_member(key, schemas, place, &name);
      const Node next_comma = after_punctuation(ended, place, ",", separator);
      const Node next_later = g_.new_node();
      g_.link(ended, next_later);
      if (is_required[name]) {
        first = g_.new_node();
      } else {
        g_.link(later, next_later);
        g_.link(comma, next_comma);
      }
      later = next_later;
      comma = next_comma;
    }
    if (place == Place::arguments) return g_.link(later, rule.end());
    close(later, "}", rule);
  }

  using RuleKey = std::pair<Schemas, Place>;

  Notation& notation_;
  Grammar& g_;
  const Json& root_;
  const Rule space_;
  std::map<RuleKey, Rule> rules_;
  std::vector<std::map<RuleKey, Rule>::iterator> pending_;
  std::map<std::tuple<long double, bool, long double, bool, bool>, Rule> numbers_;
  std::vector<EnumConstraint> enums_;
  std::set<const Json*> exclusive_;
  size_t work_ = 0;
};

}  // namespace

Rule add_schema(Grammar& grammar, const Json& schema) {
  Notation json(grammar);
  return SchemaCompiler(json, schema).compile({&schema});
}

Rule add_arguments(Notation& notation, const Json& schema) {
  static const Json kAnyObject{{"type", "object"}};
  return SchemaCompiler(notation, schema).compile({&schema, &kAnyObject});
}

}  // namespace kbit::grammar
