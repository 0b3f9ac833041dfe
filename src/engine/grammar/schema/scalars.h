// The strings and the numbers of a case, each as a union of sets.
#pragma once

#include <vector>

#include "engine/grammar/numbers.h"
#include "engine/grammar/schema/cases.h"
#include "engine/grammar/string_sets.h"
#include "engine/grammar/work_budget.h"

namespace kbit::grammar {

std::vector<Strings> strings_of(const Case& whole, StringSets& sets, WorkBudget& budget);
std::vector<Numbers> numbers_of(const Case& whole, WorkBudget& budget);
/// The set of the strings among `values`.
StringSets::Id listed_strings(const std::vector<const Json*>& values, StringSets& sets);

}  // namespace kbit::grammar
