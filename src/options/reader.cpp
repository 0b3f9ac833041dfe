#include "options/reader.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "base/strings.h"
#include "options/values.h"

namespace kbit::options {
namespace {

/// Returns the `--no-x` form of a flag's spelling, and nothing for other options.
std::optional<std::string> negation(const Option& option, const std::string& spelling) {
  if (option.value.type != Type::flag || !spelling.starts_with("--")) return {};
  return "--no-" + spelling.substr(2);
}

}  // namespace

Reader::Reader(Table table) : table_(std::move(table)) {
  for (const Group& group : table_) {
    for (const Option& option : group.rows) rows_.push_back(&option);
  }
}

std::optional<Reader::Match> Reader::find(std::string_view spelling) const {
  const std::string wanted = replace_all(spelling, "_", "-");
  for (const Option* option : rows_) {
    for (const std::string& name : option->spellings()) {
      if (name == wanted || negation(*option, name) == wanted) return Match{option, name != wanted};
    }
  }
  return {};
}

std::optional<std::string> Reader::suggest(std::string_view spelling) const {
  std::vector<std::string> known;
  for (const Option* option : rows_) {
    if (option->value.support == Support::refused) continue;
    for (const std::string& name : option->spellings()) {
      known.push_back(name);
      if (const auto negated = negation(*option, name)) known.push_back(*negated);
    }
  }
  const std::string wanted = replace_all(spelling, "_", "-");
  // Every short option is one edit away from all the others.
  if (wanted.size() <= 2) return {};
  const auto completes = [&](const std::string& name) { return name.starts_with(wanted); };
  if (std::ranges::count_if(known, completes) == 1) return *std::ranges::find_if(known, completes);
  return nearest(wanted, known);
}

void Reader::assign(Match match, Given given) {
  const Option& option = *match.option;
  if (option.value.type == Type::flag) {
    given.text = read_bool(given) != match.negated ? "true" : "false";
    given.bare = given.bare || match.negated;
  }
  if (const Given* earlier = this->given(option.name)) {
    if (earlier->source != given.source) return;
    if (!is_list(option.value.type)) {
      if (earlier->text == given.text) return;
      throw contradiction(earlier->describe(), given.describe());
    }
  }
  assignments_.push_back({&option, std::move(given)});
}

void Reader::assign_entry(Match match, std::string_view key, std::span<const std::string> values,
                          const Given& origin) {
  const Option& option = *match.option;
  if (values.size() > 1 && !is_list(option.value.type))
    throw UsageError(origin.name + " takes one value, not a list");
  for (const std::string& value : values) assign(match, {origin.name, value, origin.source});
  // A null under an alias only stands for the default that the alias had in its own tool.
  if (values.empty() && !option.traits.if_null.empty() && replace_all(key, "_", "-") == option.name)
    nulls_.push_back({&option, {origin.name, option.traits.if_null, origin.source}});
}

void Reader::store(std::vector<UsageError>* mistakes) {
  for (const Assignment& null : nulls_) {
    if (given(null.option->name) == nullptr) assignments_.push_back(null);
  }
  for (const Assignment& assignment : assignments_) {
    try {
      assignment.option->value.store(assignment.given);
    } catch (const UsageError& mistake) {
      if (mistakes == nullptr || assignment.given.source != Source::config_file) throw;
      mistakes->push_back(mistake);
    }
  }
  if (mistakes != nullptr && !mistakes->empty()) return;
  for (const Group& group : table_) {
    if (group.finish) group.finish();
  }
}

const Given* Reader::given(std::string_view name) const {
  KBIT_CHECK(std::ranges::any_of(rows_, [&](const Option* row) { return row->name == name; }));
  for (const Assignment& assignment : assignments_) {
    if (assignment.option->name == name) return &assignment.given;
  }
  return nullptr;
}

std::vector<Reader::Assignment> Reader::unmet_needs() const {
  std::vector<Assignment> unmet;
  for (const Option* option : rows_) {
    const std::string& needed = option->traits.needs;
    if (needed.empty() || given(needed) != nullptr) continue;
    if (const Given* value = given(option->name)) unmet.push_back({option, *value});
  }
  return unmet;
}

void Reader::note_unused(std::string_view name, std::string_view when) const {
  if (const Given* value = given(name)) log::info("note: {} has no effect {}", value->name, when);
}

void Reader::note_unused(const Group& group, std::string_view when) const {
  for (const Option& option : group.rows) {
    if (option.value.support == Support::supported) note_unused(option.name, when);
  }
}

}  // namespace kbit::options
