#include "train/data/schema_hints.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <string_view>
#include <vector>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "base/os/shell.h"
#include "base/strings.h"
#include "train/data/messages.h"

namespace kbit::train {
namespace {

/// Rows that are keyed by their own ids would fill the screen.
constexpr size_t kMaxColumnsShown = 40;

bool is_id_column(const std::string& name) {
  const std::string plain = normalized_name(name);
  return plain.empty() || plain == "id" || plain == "idx" || plain == "index" ||
         plain.ends_with("_id") || plain.starts_with("unnamed:");
}

bool is_answer_column(const std::string& name) {
  return std::ranges::any_of(
      std::array{"answer", "output", "response", "completion", "reply", "target", "label"},
      [&](const char* word) { return normalized_name(name).find(word) != std::string::npos; });
}

/// Writes the Jinja that prints a column.
std::string template_for(const std::string& name) {
  const auto is_letter = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  const bool is_identifier = std::ranges::all_of(name, is_letter) &&
                             std::isdigit(static_cast<unsigned char>(name.front())) == 0;
  return fmt::format("{{{{ {} }}}}",
                     is_identifier ? name : fmt::format("row[{}]", Json(name).dump()));
}

/// Returns options that read all of the row's columns, and names any ids that they do not read.
std::string suggested_options(const Json& row, RowKind kind, bool ignores_labels) {
  std::vector<std::string> names;
  std::vector<std::string> ids;
  for (const auto& [name, value] : row.items()) {
    const bool is_side = group_size(kind) == 2 && (name == "chosen" || name == "rejected");
    const bool is_verdict = kind == RowKind::labelled_completions && name == "label";
    if (!is_side && !is_verdict) (is_id_column(name) ? ids : names).push_back(shortened(name));
  }
  if (names.empty() || row.size() > kMaxColumnsShown)
    return ignores_labels ? spell_options("--prompt-field NAME")
                          : spell_options("--prompt-field NAME --completion-field NAME");
  const std::string rest =
      ids.empty() ? "" : fmt::format(", which does not read {}", fmt::join(ids, ", "));
  if (names.size() == 1 && kind == RowKind::answers)
    return spell_options("--dataset-text-field ") + shell_quoted(names[0]) + rest;

  std::string answer;
  if (names.size() > 1 && group_size(kind) == 1 && !ignores_labels) {
    const auto named = std::find_if(names.rbegin(), names.rend(), is_answer_column);
    const auto found = named != names.rend() ? named.base() - 1 : names.end() - 1;
    answer = format_message(" --completion-field {}", shell_quoted(*found));
    names.erase(found);
  }
  if (names.size() == 1)
    return format_message("--prompt-field {}{}{}", shell_quoted(names[0]), answer, rest);
  std::ranges::transform(names, names.begin(), template_for);
  return format_message("--prompt-template {}{}{}",
                        shell_quoted(fmt::format("{}", fmt::join(names, " "))), answer, rest);
}

/// Says which columns a method's rows need.
const char* columns_needed(RowKind kind) {
  switch (kind) {
    case RowKind::answers:
      return "messages, prompt and completion, instruction and output, or text";
    case RowKind::pairs:
    case RowKind::scored_pairs:
      return "chosen and rejected, with or without prompt";
    case RowKind::labelled_completions:
      return "prompt, completion and a label of true or false, or else chosen and rejected";
    case RowKind::prompts:
      return "prompt, messages, question, instruction or text";
    case RowKind::classes:
      return "text or messages, and label";
  }
  fail_check("a known kind of row", __FILE__, __LINE__);
}

}  // namespace

std::string listed_columns(const Json& row) {
  std::vector<std::string> names;
  for (const auto& [name, value] : row.items()) {
    if (names.size() == kMaxColumnsShown)
      return fmt::format("{} and {} more", fmt::join(names, ", "), row.size() - names.size());
    names.push_back(shortened(name));
  }
  return fmt::format("{}", fmt::join(names, ", "));
}

Error missing_column(const std::string& name, const Json& row, RowKind kind) {
  return error("{} is missing or null, among the columns [{}]", name, listed_columns(row))
      .cure(
          "this method needs the columns {}; --rename-columns maps other names onto those, as in "
          R"('{{"NAME": "{}"}}')",
          columns_needed(kind), name);
}

Error unknown_schema(Columns& columns, std::span<const Schema> schemas, RowKind kind,
                     bool ignores_labels) {
  const Json& row = columns.row();
  if (group_size(kind) == 2 && !columns.has("chosen")) return missing_column("chosen", row, kind);
  const bool may_be_data = std::ranges::any_of(
      row.get_ref<const Json::object_t&>(),
      [](const auto& item) { return item.first.find_first_of(" ?.") != std::string::npos; });
  const std::string cure = fmt::format(
      "{}name the columns to read, as in {}",
      may_be_data
          ? spell_options("if the first row is data, add a header or give --sample-by line; else ")
          : "",
      suggested_options(row, kind, ignores_labels));
  const auto has = [&](const std::string& name) { return columns.has(name); };
  for (const Schema& schema : schemas) {
    const bool is_asked_for = schemas.size() == 1;
    if (!is_asked_for && (kind != RowKind::answers || is_preference(schema.names.back()) ||
                          std::ranges::none_of(schema.names, has)))
      continue;
    return Error{fmt::format("{} is missing or null, among the columns [{}]",
                             *std::ranges::find_if_not(schema.names, has), listed_columns(row)),
                 cure};
  }
  return Error{fmt::format("the columns [{}] make none of the {} {}", listed_columns(row),
                           kind == RowKind::answers ? "known schemas, such as"
                                                    : "schemas that this method needs:",
                           ignores_labels ? "text or messages" : columns_needed(kind)),
               cure};
}

void require_no_target_column(const Json& row) {
  // A model learns a class's name better than its number, so columns of names come first.
  constexpr std::array kTargets{"label_text", "label_name", "label",       "labels", "class",
                                "target",     "sentiment",  "intent",      "answer", "response",
                                "output",     "completion", "translation", "summary"};
  std::vector<std::string> names;
  for (const auto& [name, value] : row.items()) {
    // A list named `labels` belongs to a pre-tokenized text, and is not a target.
    if (!value.is_structured()) names.push_back(normalized_name(name));
  }
  const auto* target = std::ranges::find_first_of(kTargets, names);
  if (target == kTargets.end()) return;
  throw error("the columns text and {} can be trained in two ways", *target)
      .cure(
          "give --prompt-field 'text' --completion-field '{0}' to learn the {0} of each text, or "
          "--dataset-text-field 'text' to learn the texts alone{1}",
          *target,
          std::string_view(*target).starts_with("label")
              ? spell_options("; --method classify trains a classifier")
              : "");
}

}  // namespace kbit::train
