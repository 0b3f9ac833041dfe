#include "engine/grammar/schema/scalars.h"

#include <algorithm>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_numbers.h"
#include "engine/grammar/schema/formats.h"

namespace kbit::grammar {
namespace {

std::vector<Strings> violating_strings(const Strings& strings, const Subschema& schema,
                                       StringSets& sets) {
  std::vector<Strings> found;
  for (const Count outside : {schema.length.below(), schema.length.above()}) {
    if (!(strings.length & outside).is_empty())
      found.push_back({strings.set, strings.length & outside});
  }
  const auto add_all_but = [&](StringSets::Id set) {
    found.push_back({sets.both(strings.set, sets.all_but(set)), strings.length});
  };
  if (schema.pattern) add_all_but(sets.matching(*schema.pattern, StringSets::Reading::possible));
  if (schema.listed) add_all_but(listed_strings(schema.listed->values, sets));
  return found;
}

Numbers with_divisor(Numbers numbers, long double factor, bool must_divide) {
  const std::optional<Decimal> decimal = Decimal::of(factor);
  if (!decimal) {
    throw error("the schema keyword 'multipleOf' has the value {}", static_cast<double>(factor))
        .cure("give it at most 18 digits and 15 decimals");
  }
  const Numbers::Divisor divisor{*decimal, must_divide};
  if (std::ranges::count(numbers.divisors, divisor) == 0) numbers.divisors.push_back(divisor);
  return numbers;
}

std::vector<Numbers> violating_numbers(const Numbers& numbers, const Subschema& schema,
                                       WorkBudget& budget) {
  std::vector<Numbers> found;
  const auto add_within = [&](const Interval& interval) {
    if (!(numbers.interval & interval).is_empty())
      found.push_back({numbers.interval & interval, numbers.is_integer, numbers.divisors});
  };
  add_within(schema.interval.below());
  add_within(schema.interval.above());
  if (schema.listed) {
    budget.spend(4 * schema.listed->values.size());
    std::set<long double> points;
    for (const Json* value : schema.listed->values) {
      if (const std::optional<long double> number = number_of(*value)) points.insert(*number);
    }
    Interval gap;
    for (const long double point : points) {
      add_within({gap.low, {point, true}});
      gap.low = {point, true};
    }
    add_within(gap);
    return found;
  }
  if (schema.multiple_of) found.push_back(with_divisor(numbers, *schema.multiple_of, false));
  if ((schema.types & json_types::kFraction) == 0 && !numbers.is_integer)
    found.push_back(with_divisor(numbers, 1, false));
  return found;
}

}  // namespace

StringSets::Id listed_strings(const std::vector<const Json*>& values, StringSets& sets) {
  std::vector<std::string_view> words;
  for (const Json* value : values) {
    if (value->is_string()) words.emplace_back(value->get_ref<const std::string&>());
  }
  return sets.listed(words);
}

std::vector<Strings> strings_of(const Case& whole, StringSets& sets, WorkBudget& budget) {
  const bool has_pattern = std::ranges::any_of(
      whole.parts, [](const Subschema* part) { return part->pattern.has_value(); });
  Strings strings;
  for (const Subschema* part : whole.parts) {
    strings.length = strings.length & part->length;
    if (part->pattern) strings.set = sets.both(strings.set, sets.matching(*part->pattern));
    if (const auto format = pattern_of_format(part->format, has_pattern)) {
      strings.set =
          sets.both(strings.set, sets.matching(*format, StringSets::Reading::certain, true));
    }
  }
  return excluding(strings, whole.exclusions_for(json_types::kString), budget,
                   [&](const Strings& some, const Subschema& schema) {
                     return violating_strings(some, schema, sets);
                   });
}

std::vector<Numbers> numbers_of(const Case& whole, WorkBudget& budget) {
  const unsigned types = whole.types & (json_types::kInteger | json_types::kFraction);
  Numbers numbers{.is_integer = types == json_types::kInteger};
  if (types == json_types::kFraction) numbers = with_divisor(numbers, 1, false);
  for (const Subschema* part : whole.parts) {
    numbers.interval = numbers.interval & part->interval;
    if (part->multiple_of) numbers = with_divisor(numbers, *part->multiple_of, true);
  }
  return excluding(numbers, whole.exclusions_for(types), budget,
                   [&](const Numbers& some, const Subschema& schema) {
                     return violating_numbers(some, schema, budget);
                   });
}

}  // namespace kbit::grammar
