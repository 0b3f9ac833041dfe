#include "train/data/row_shaper.h"

#include <algorithm>
#include <set>
#include <string_view>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/strings.h"
#include "train/data/messages.h"
#include "train/data/schema_hints.h"

namespace kbit::train {
namespace {

// Messages call the templates' results by these names.
constexpr const char* kRenderedPrompt = "the rendered prompt";
constexpr const char* kRenderedCompletion = "the rendered completion";
/// The variable that holds the whole row, for columns whose names are not identifiers.
constexpr const char* kRowVariable = "row";

/// A renamed member replaces any other of its new name.
Json with_renamed_keys(Json object, const std::map<std::string, std::string>& renames) {
  if (renames.empty()) return object;
  std::map<std::string, std::string> sources;
  for (const auto& [key, value] : object.items()) {
    const auto found = renames.find(normalized_name(key));
    if (found == renames.end() || value.is_null()) continue;
    const auto [first, is_new] = sources.emplace(normalized_name(found->second), key);
    if (!is_new) throw error("{} and {} are both renamed to {}", first->second, key, found->second);
  }
  Json result = Json::object();
  for (auto& [key, value] : object.get_ref<Json::object_t&>()) {
    const auto found = renames.find(normalized_name(key));
    const std::string& name = found != renames.end() ? found->second : key;
    const auto source = sources.find(normalized_name(name));
    if (source == sources.end() || source->second == key) result[name] = std::move(value);
  }
  return result;
}

Json template_variables(const Json& row) {
  Json variables = row;
  for (const auto& [name, value] : row.items()) {
    if (const std::string plain = normalized_name(name); !variables.contains(plain))
      variables[plain] = value;
  }
  if (!variables.contains(kRowVariable)) variables[kRowVariable] = row;
  return variables;
}

}  // namespace

std::map<std::string, std::string> read_renames(std::string_view option, const std::string& text) {
  if (text.empty()) return {};
  const Json object = parse_json(text, option);
  if (!object.is_object() || !std::ranges::all_of(object, &Json::is_string)) {
    throw error("{} is {}", option, text)
        .cure(R"(give a JSON object from the data's names to kbit's, such as {{"old": "new"}})");
  }
  std::map<std::string, std::string> renames;
  for (const auto& [from, to] : object.items()) renames[normalized_name(from)] = to;
  return renames;
}

std::string prompt_column(const ColumnOptions& options) {
  return options.prompt_template.empty() ? options.prompt_field : kRenderedPrompt;
}

std::string completion_column(const ColumnOptions& options) {
  return options.completion_template.empty() ? options.completion_field : kRenderedCompletion;
}

RowShaper::RowShaper(const ColumnOptions& options)
    : columns_(read_renames(spell_options("--rename-columns"), options.rename_columns)),
      message_keys_(
          read_renames(spell_options("--rename-message-keys"), options.rename_message_keys)),
      roles_(read_renames(spell_options("--rename-roles"), options.rename_roles)),
      message_columns_{"messages",
                       "conversations",
                       "conversation",
                       "prompt",
                       "completion",
                       "chosen",
                       "rejected",
                       normalized_name(options.prompt_field),
                       normalized_name(options.completion_field)} {
  add_template(spell_options("--prompt-template"), kRenderedPrompt, options.prompt_template);
  add_template(spell_options("--completion-template"), kRenderedCompletion,
               options.completion_template);
}

void RowShaper::add_template(const std::string& option, const std::string& column,
                             const std::string& source) {
  if (source.empty()) return;
  if (source.find("{{") == std::string::npos && source.find("{%") == std::string::npos) {
    throw error("{} reads no column, so it is the same for all rows", option)
        .cure("write a column in double braces, as in {{{{ question }}}}");
  }
  try {
    // Jinja drops one line break at the end, which must not be the user's.
    templates_.push_back({option, column, source, jinja::Template(source + "\n")});
  } catch (const Error& failure) {
    throw Error(fmt::format("{}: {}", option, failure.cause()), failure.cure());
  }
}

Json RowShaper::renamed(Json row) const {
  row = with_renamed_keys(std::move(row), columns_);
  if (message_keys_.empty() && roles_.empty()) return row;
  for (auto& [name, value] : row.get_ref<Json::object_t&>()) {
    if (std::ranges::count(message_columns_, normalized_name(name)) == 0) continue;
    if (!value.is_array()) {
      rename_in_message(value);
      continue;
    }
    for (Json& message : value) rename_in_message(message);
  }
  return row;
}

void RowShaper::rename_in_message(Json& message) const {
  if (!message.is_object()) return;
  message = with_renamed_keys(std::move(message), message_keys_);
  for (const char* key : {"role", "from"}) {
    const Json& role = field_of(message, key);
    if (!role.is_string()) continue;
    const auto found = roles_.find(normalized_name(role.get_ref<const std::string&>()));
    if (found != roles_.end()) message[key] = found->second;
  }
}

void RowShaper::render(Columns& columns) const {
  if (templates_.empty()) return;
  const Json& row = columns.row();
  const Json variables = template_variables(row);
  for (const ColumnTemplate& entry : templates_) {
    std::set<std::string> names_read;
    try {
      columns.add_rendered(entry.column, entry.parsed.render_strictly(variables, names_read));
    } catch (const Error& failure) {
      throw error("{}: {}", entry.option, failure.cause())
          .cure(
              "use the columns [{}]; write {{{{ NAME | default('', true) }}}} for one that may be "
              "missing or null",
              listed_columns(row));
    }
    for (const auto& [name, value] : row.items()) {
      const bool is_read_from_row =
          names_read.contains(kRowVariable) && entry.source.find(name) != std::string::npos;
      if (is_read_from_row || names_read.contains(name) ||
          names_read.contains(normalized_name(name)))
        columns.mark_as_templated(name);
    }
  }
}

}  // namespace kbit::train
