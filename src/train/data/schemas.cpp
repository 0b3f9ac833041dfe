#include "train/data/schemas.h"

#include <algorithm>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "base/error.h"
#include "base/strings.h"
#include "text/chat/content_parts.h"
#include "train/data/messages.h"
#include "train/data/schema_hints.h"
#include "train/data/skip_flags.h"

namespace kbit::train {
namespace {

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

/// pandas and datasets can save a whole table as one object, by columns.
bool is_whole_table(const Json& row) {
  const auto is_column = [](const Json& value) {
    return (value.is_object() && !value.empty()) ||
           (value.is_array() && !value.empty() && !value[0].is_object());
  };
  return !row.empty() && std::ranges::all_of(row, is_column);
}

/// A row that remembers which of its columns were read.
class Columns {
 public:
  Columns(const Json& row, CompatVersion compat) : compat_(compat) {
    for (const auto& [name, value] : row.items())
      all_.push_back({name, normalized_name(name), &value});
  }

  bool mentions(const std::string& name) { return find(name) != nullptr; }
  bool has(const std::string& name) {
    const Column* column = find(name);
    return column != nullptr && !column->value->is_null();
  }
  /// Returns the value of a column that has not been read yet, or else null.
  Json untaken(const std::string& name) {
    const Column* column = find(name);
    return column != nullptr && !column->is_taken ? *column->value : Json();
  }
  const Json& take(const std::string& name) {
    static const Json kNull;
    Column* column = find(name);
    if (column == nullptr) return kNull;
    if (!std::exchange(column->is_taken, true))
      column->messages = messages_in_string(*column->value, name, compat_);
    return column->messages.is_null() ? *column->value : column->messages;
  }
  std::string text(const std::string& name) { return read_text(take(name), name, compat_); }
  std::string optional_text(const std::string& name) {
    return take(name).is_null() ? "" : text(name);
  }
  std::string nonempty_text(const std::string& name) {
    std::string value = text(name);
    if (trim(value).empty()) throw error("{} is empty", name);
    return value;
  }
  Json messages(const std::string& name) { return read_messages(take(name), name, compat_); }

  /// Describes a skip flag that excludes the row. The columns in `content` are data, never flags.
  std::string skip_reason(std::span<const std::string> content) const {
    for (const Column& column : all_) {
      if (is_row_skip_flag(column.plain, *column.value) &&
          std::ranges::count(content, column.plain, normalized_name) == 0) {
        return fmt::format("{} is {}, which marks the row as not to be trained", column.plain,
                           read_text(*column.value, column.plain, compat_));
      }
    }
    return {};
  }

  std::vector<std::string> unused() const {
    std::vector<std::string> names;
    for (const Column& column : all_) {
      if (!column.value->empty() && !column.is_taken) names.push_back(shortened(column.name));
    }
    return names;
  }

 private:
  struct Column {
    std::string name;
    std::string plain;
    const Json* value;
    bool is_taken = false;
    Json messages;
  };

  /// Finds a column by its exact name, or else by its normalized name.
  Column* find(const std::string& name) {
    auto found = std::ranges::find(all_, name, &Column::name);
    if (found != all_.end()) return &*found;
    const std::string plain = normalized_name(name);
    if (std::ranges::count(all_, plain, &Column::plain) > 1)
      throw error("the row has two columns that read as '{}'", plain);
    found = std::ranges::find(all_, plain, &Column::plain);
    return found != all_.end() ? &*found : nullptr;
  }

  CompatVersion compat_;
  std::vector<Column> all_;
};

struct Schema {
  /// The columns that every such row has.
  std::vector<std::string> names;
  Sample (*read)(Columns& row, const std::vector<std::string>& names, const DataOptions& options);
};

bool has_no_weight(const Json& message) {
  return field_of(message, "weight") == 0;
}

bool has_answer(const ChatSample& chat) {
  for (size_t i = 0; i < chat.messages.size(); ++i) {
    if (chat.is_answer(i)) return true;
  }
  return false;
}

bool has_skipped_answer(const ChatSample& chat) {
  return std::ranges::any_of(chat.messages, [](const Json& message) {
    return message["role"] == "assistant" && has_no_weight(message);
  });
}

/// Reads Alpaca's `history`: a list of [question, answer] pairs, or of messages.
Json read_history(Columns& row, CompatVersion compat) {
  const Json given = compat == CompatVersion::v1 ? Json() : row.untaken("history");
  // A column of this name may well hold prose.
  const std::string_view text = given.is_string() ? trim(given.get_ref<const std::string&>()) : "";
  const bool is_quoted_list =
      text.starts_with('[') && trim(text.substr(1)).find_first_of("[]{") == 0;
  if (!given.is_array() && !is_quoted_list) return Json::array();
  const Json list = unquoted(row.take("history"), "history", compat);
  if (std::ranges::all_of(list, &Json::is_object)) return read_messages(list, "history", compat);
  Json messages = Json::array();
  for (const Json& pair : list) {
    const std::string field = fmt::format("history[{}]", messages.size() / 2);
    if (!pair.is_array() || pair.size() != 2)
      throw error("{} is not a pair of a question and an answer", field);
    for (const int side : {0, 1}) {
      const std::string content = read_text(pair[side], field, compat);
      if (trim(content).empty()) throw error("{}[{}] is empty", field, side);
      messages.push_back(make_message(side == 0 ? "user" : "assistant", content));
    }
  }
  return messages;
}

/// Adds the columns that any chat may have.
Sample completed(ChatSample chat, Columns& row, const std::string& answer_column,
                 CompatVersion compat) {
  const bool has_system = !chat.messages.empty() && chat.messages[0]["role"] == "system";
  if (const std::string system = has_system ? "" : row.optional_text("system"); !system.empty()) {
    chat.messages.insert(chat.messages.begin(), make_message("system", system));
    ++chat.prompt_messages;
  }
  const std::string tool_column = !row.has("tools") && row.has("functions") ? "functions" : "tools";
  if (Json tools = read_tools(row.take(tool_column), tool_column, compat); !tools.is_null()) {
    chat.context["tools"] = std::move(tools);
  }
  for (const char* name : {"documents", "chat_template_kwargs"}) {
    if (Json value = unquoted(row.take(name), name, compat); !value.is_null())
      chat.context[name] = std::move(value);
  }
  if (compat != CompatVersion::v1) {
    // Training on the whole chat would include the messages that are excluded.
    if (std::ranges::any_of(chat.messages, has_no_weight)) chat.trains_prompt = false;
    if (has_skipped_answer(chat)) return chat;
  }
  if (chat.trains_prompt ? !chat.messages.empty() : has_answer(chat)) return chat;
  throw error("{} has no answer by the assistant to train on", answer_column);
}

Sample read_conversation_row(Columns& row, const std::vector<std::string>& names,
                             const DataOptions& options) {
  ChatSample chat{.trains_prompt = !options.assistant_only_loss};
  chat.messages = row.messages(names[0]);
  return completed(std::move(chat), row, names[0], options.compat);
}

Sample exchange_of(Json prompt, Json completion, Columns& row, const std::string& answer_column,
                   const DataOptions& options) {
  ChatSample chat{.prompt_messages = prompt.size(), .trains_prompt = !options.completion_only_loss};
  chat.messages = prompt.size() == 1 ? read_history(row, options.compat) : Json::array();
  // As in LLaMA-Factory, earlier answers are trained too, but not in a preference row.
  if (!chat.messages.empty())
    chat.prompt_messages = is_preference(answer_column) ? chat.messages.size() + 1 : 0;
  for (Json& message : prompt) chat.messages.push_back(std::move(message));
  for (Json& message : completion) chat.messages.push_back(std::move(message));
  return completed(std::move(chat), row, answer_column, options.compat);
}

Json only_message(std::string_view role, std::string_view content) {
  return Json::array({make_message(role, content)});
}

/// Reads two columns, each of which holds a text or a list of messages.
Sample read_question_row(Columns& row, const std::vector<std::string>& names,
                         const DataOptions& options) {
  const auto side = [&](const std::string& name, std::string_view role) {
    const Json& value = row.take(name);
    if (value.contains("messages"))
      return read_messages(value["messages"], name + ".messages", options.compat);
    if (value.is_object() && (value.contains("role") || value.contains("from")))
      return read_messages(Json::array({value}), name, options.compat);
    return value.is_array() ? row.messages(name) : only_message(role, row.nonempty_text(name));
  };
  Json prompt = side(names[0], "user");
  if (std::ranges::all_of(prompt, [](const Json& turn) { return turn["role"] == "assistant"; }))
    throw error("{} has no question, so it is no prompt", names[0]);
  Json completion = side(names[1], "assistant");
  // Preference rows often repeat the prompt in their answers.
  const auto is_the_question = [&](const Json& message) { return message == prompt.back(); };
  if (std::ranges::any_of(completion, is_the_question) && completion[0]["role"] != "assistant")
    prompt = Json::array();
  return exchange_of(std::move(prompt), std::move(completion), row, names[1], options);
}

/// Reads a preference row with an implicit prompt: all but the last message, or part of the text.
Sample read_chosen_row(Columns& row, const std::vector<std::string>& names,
                       const DataOptions& options) {
  if (!row.take(names[0]).is_array()) return TextSample{.completion = row.nonempty_text(names[0])};
  ChatSample chat{.trains_prompt = !options.completion_only_loss};
  chat.messages = row.messages(names[0]);
  chat.prompt_messages = std::max<size_t>(chat.messages.size(), 1) - 1;
  return completed(std::move(chat), row, names[0], options.compat);
}

Sample read_completion_row(Columns& row, const std::vector<std::string>& names,
                           const DataOptions& options) {
  if (row.take(names[0]).is_structured() || row.take(names[1]).is_structured()) {
    return read_question_row(row, names, options);
  }
  return TextSample{row.nonempty_text(names[0]), row.nonempty_text(names[1]),
                    !options.completion_only_loss};
}

Sample read_alpaca_row(Columns& row, const std::vector<std::string>& names,
                       const DataOptions& options) {
  std::string prompt = row.nonempty_text(names[0]);
  for (const char* name : {"input", "context"}) {
    if (const std::string more = row.optional_text(name); !trim(more).empty())
      prompt += "\n\n" + more;
  }
  return exchange_of(only_message("user", prompt),
                     only_message("assistant", row.nonempty_text(names[1])), row, names[1],
                     options);
}

Sample read_context_row(Columns& row, const std::vector<std::string>& names,
                        const DataOptions& options) {
  const bool is_text = !row.take(names[0]).is_structured() && !row.take(names[1]).is_structured();
  if (!is_text) return read_question_row(row, names, options);
  const std::string context = row.optional_text("context");
  const std::string prompt =
      (trim(context).empty() ? "" : context + "\n\n") + row.nonempty_text(names[0]);
  return exchange_of(only_message("user", prompt),
                     only_message("assistant", row.nonempty_text(names[1])), row, names[1],
                     options);
}

Sample read_input_row(Columns& row, const std::vector<std::string>& names,
                      const DataOptions& options) {
  if (row.mentions("instruction")) throw error("instruction is missing or null");
  return read_question_row(row, names, options);
}

Sample read_text_row(Columns& row, const std::vector<std::string>& names,
                     const DataOptions& /*options*/) {
  return TextSample{.completion = row.nonempty_text(names[0])};
}

std::vector<Schema> schemas_to_try(const DataOptions& options) {
  if (!options.prompt_field.empty()) {
    return {{{options.prompt_field, options.completion_field}, read_question_row}};
  }
  if (names_columns(options)) return {{{options.dataset_text_field}, read_text_row}};
  std::vector<Schema> schemas{{{"prompt", "chosen"}, read_completion_row},
                              {{"instruction", "chosen"}, read_alpaca_row},
                              {{"question", "chosen"}, read_question_row},
                              {{"input", "chosen"}, read_question_row},
                              {{"conversations", "chosen"}, read_question_row},
                              {{"chosen"}, read_chosen_row},
                              {{"input", "preferred_output"}, read_question_row},
                              {{"messages"}, read_conversation_row},
                              {{"conversations"}, read_conversation_row},
                              {{"conversation"}, read_conversation_row},
                              {{"prompt", "completion"}, read_completion_row},
                              {{"question", "answer"}, read_context_row},
                              {{"instruction", "output"}, read_alpaca_row},
                              {{"instruction", "response"}, read_alpaca_row},
                              {{"instruction", "answer"}, read_alpaca_row},
                              {{"question", "response"}, read_context_row},
                              {{"prompt", "response"}, read_question_row},
                              {{"input", "output"}, read_input_row}};
  schemas.insert(options.dataset_text_field.empty() ? schemas.end() : schemas.begin(),
                 {{"text"}, read_text_row});
  return schemas;
}

Error unknown_schema(const Json& row, Columns& columns, std::span<const Schema> schemas) {
  const bool may_be_data = std::ranges::any_of(
      row.get_ref<const Json::object_t&>(),
      [](const auto& item) { return item.first.find_first_of(" ?.") != std::string::npos; });
  const std::string cure = fmt::format(
      "{}name the columns to train on, as in {}",
      may_be_data
          ? spell_options("if the first row is data, add a header or give --sample-by line; else ")
          : "",
      suggested_options(row));
  const auto has = [&](const std::string& name) { return columns.has(name); };
  std::vector<std::string> names;
  for (const auto& [name, value] : row.items()) names.push_back(shortened(name));
  for (const Schema& schema : schemas) {
    const bool is_asked_for = schemas.size() == 1;
    if (!is_asked_for &&
        (is_preference(schema.names.back()) || std::ranges::none_of(schema.names, has)))
      continue;
    return Error{fmt::format("{} is missing or null, among the columns [{}]",
                             *std::ranges::find_if_not(schema.names, has), first_few(names)),
                 cure};
  }
  return Error{
      fmt::format("the columns [{}] make none of the known schemas, such as messages, prompt "
                  "and completion, instruction and output, or text",
                  first_few(names)),
      cure};
}

}  // namespace

ParsedRow read_sample(const Json& row, const DataOptions& options) {
  const std::vector<Schema> schemas = schemas_to_try(options);
  if (is_whole_table(row))
    throw error("the row holds whole columns, not one example").cure("{}", kCureForTables);
  Columns columns(row, options.compat);
  const bool is_v1 = options.compat == CompatVersion::v1;
  if (is_v1 && columns.has("completion") && columns.mentions("label") &&
      field_of(row, "label") == false)
    throw error("label is false, which marks an answer that is not to be learned");
  const auto has = [&](const std::string& name) { return columns.has(name); };
  const auto schema = std::ranges::find_if(
      schemas, [&](const Schema& candidate) { return std::ranges::all_of(candidate.names, has); });
  if (schema == schemas.end()) throw unknown_schema(row, columns, schemas);
  const bool is_text = schema->read == read_text_row;
  const bool checks_intent = !is_v1 && !options.is_calibration;
  if (checks_intent && is_text && options.dataset_text_field.empty()) require_no_target_column(row);
  // Plain text, and columns that the user chose, may come with a picture that they do not need.
  if (checks_intent && options.compat >= CompatVersion::v3 && !is_text && !names_columns(options))
    text::require_no_media_members(row, "the column ");
  ParsedRow parsed{.skip_reason = is_v1 ? "" : columns.skip_reason(schema->names)};
  if (!parsed.skip_reason.empty()) return parsed;

  parsed.sample = schema->read(columns, schema->names, options);
  parsed.schema = fmt::format("{}", fmt::join(schema->names, " and "));
  parsed.unused = columns.unused();
  if (checks_intent && !is_text) parsed.label = columns.untaken("label");
  if (const auto* chat = std::get_if<ChatSample>(&parsed.sample);
      chat != nullptr && !chat->trains_prompt && !has_answer(*chat)) {
    parsed.skip_reason = "every answer is marked as not to be trained";
  }
  return parsed;
}

bool names_columns(const DataOptions& options) {
  // TRL's config files name the field "text" whatever the schema of their rows.
  return !options.prompt_field.empty() ||
         (!options.dataset_text_field.empty() && options.dataset_text_field != "text");
}

bool is_preference(std::string_view schema) {
  return schema.ends_with("chosen") || schema.ends_with("preferred_output");
}

Json as_row(const Sample& sample) {
  if (const auto* text = std::get_if<TextSample>(&sample)) {
    if (text->prompt.empty()) return {{"text", text->completion}};
    return {{"prompt", text->prompt}, {"completion", text->completion}};
  }
  const auto& chat = std::get<ChatSample>(sample);
  const auto begin = chat.messages.begin();
  const auto cut = begin + static_cast<std::ptrdiff_t>(chat.prompt_messages);
  Json row{{"messages", chat.messages}};
  if (std::any_of(begin, cut, [](const Json& message) { return message["role"] != "system"; })) {
    row = {{"prompt", Json::array_t(begin, cut)},
           {"completion", Json::array_t(cut, chat.messages.end())}};
  }
  row.update(chat.context);
  return row;
}

bool matches_schema(std::span<const std::string> columns, const DataOptions& options) {
  const auto has = [&](const std::string& name) {
    return std::ranges::count(columns, normalized_name(name), normalized_name) > 0;
  };
  return std::ranges::any_of(schemas_to_try(options), [&](const Schema& schema) {
    return std::ranges::all_of(schema.names, has);
  });
}

bool is_known_column(std::string_view name, const DataOptions& options) {
  const std::string plain = normalized_name(name);
  if (plain == "tools" || plain == "functions" || plain == "documents" || plain == "rejected" ||
      plain == "non_preferred_output")
    return true;
  return std::ranges::any_of(schemas_to_try(options), [&](const Schema& schema) {
    return std::ranges::count(schema.names, plain, normalized_name) > 0;
  });
}

}  // namespace kbit::train
