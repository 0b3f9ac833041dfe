#include "train/data/row_columns.h"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "base/error.h"
#include "base/strings.h"
#include "train/data/messages.h"
#include "train/data/skip_flags.h"

namespace kbit::train {
namespace {

const Json& null_cell() {
  static const Json kNull;
  return kNull;
}

/// Parses a list of messages that a CSV cell holds as a string. Returns null for any other value.
Json messages_in_string(const Json& value, const std::string& name, CompatVersion compat) {
  if (!value.is_string()) return {};
  const std::string_view text = trim(value.get_ref<const std::string&>());
  if (!text.starts_with('[') || !trim(text.substr(1)).starts_with('{')) return {};
  const auto has = [&](std::string_view part) { return text.find(part) != text.npos; };
  if (text.starts_with("[{'") && (has("'role'") || has("'from'"))) {
    throw error("{} is a list of messages as Python prints it, not as JSON", name)
        .cure("{}", kCureForTables);
  }
  return has(R"("role")") || has(R"("from")") ? unquoted(value, name, compat) : Json();
}

}  // namespace

Columns::Columns(const Json& row, CompatVersion compat) : row_(&row), compat_(compat) {
  for (const auto& [name, value] : row.items())
    all_.push_back({name, normalized_name(name), &value});
}

void Columns::add_rendered(const std::string& name, std::string text) {
  all_.push_back({.name = name, .plain = name, .is_taken = true, .parsed = std::move(text)});
}

void Columns::mark_as_templated(const std::string& name) {
  if (Column* column = find(name)) column->is_templated = true;
}

bool Columns::has(const std::string& name) {
  const Column* column = find(name);
  return column != nullptr && !column->value().is_null();
}

Json Columns::untaken(const std::string& name) {
  const Column* column = find(name);
  return column != nullptr && !column->is_taken && !column->is_templated ? column->value() : Json();
}

const Json& Columns::take(const std::string& name) {
  Column* column = find(name);
  if (column == nullptr) return null_cell();
  if (!std::exchange(column->is_taken, true))
    column->parsed = messages_in_string(*column->cell, name, compat_);
  return column->value();
}

const Json& Columns::take_extra(const std::string& name) {
  const Column* column = find(name);
  return column != nullptr && column->is_templated ? null_cell() : take(name);
}

std::string Columns::text(const std::string& name) {
  return read_text(take(name), name, compat_);
}

std::string Columns::optional_text(const std::string& name) {
  return take_extra(name).is_null() ? "" : text(name);
}

std::string Columns::nonempty_text(const std::string& name) {
  std::string value = text(name);
  if (trim(value).empty()) throw error("{} is empty", name);
  return value;
}

Json Columns::messages(const std::string& name) {
  return read_messages(take(name), name, compat_);
}

std::string Columns::skip_reason(std::span<const std::string> content) const {
  for (const Column& column : all_) {
    if (!column.is_templated && is_row_skip_flag(column.plain, column.value()) &&
        std::ranges::count(content, column.plain, normalized_name) == 0) {
      return fmt::format("{} is {}, which marks the row as not to be trained", column.plain,
                         read_text(column.value(), column.plain, compat_));
    }
  }
  return {};
}

std::vector<std::string> Columns::unused() const {
  std::vector<std::string> names;
  for (const Column& column : all_) {
    if (!column.is_taken && !column.is_templated && !column.value().empty())
      names.push_back(shortened(column.name));
  }
  return names;
}

Columns::Column* Columns::find(const std::string& name) {
  auto found = std::ranges::find(all_, name, &Column::name);
  if (found != all_.end()) return &*found;
  const std::string plain = normalized_name(name);
  if (std::ranges::count(all_, plain, &Column::plain) > 1)
    throw error("the row has two columns that read as '{}'", plain);
  found = std::ranges::find(all_, plain, &Column::plain);
  return found != all_.end() ? &*found : nullptr;
}

}  // namespace kbit::train
