#include "train/data/schemas.h"

#include <algorithm>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "base/error.h"
#include "base/strings.h"
#include "train/data/messages.h"
#include "train/data/row_shaper.h"

namespace kbit::train {
namespace {

using ColumnNames = std::vector<std::string>;

bool has_no_weight(const Json& message) {
  return field_of(message, "weight") == 0;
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
                 const DataOptions& options) {
  const CompatVersion compat = options.compat;
  if (chat.messages.empty() || chat.messages[0]["role"] != "system") {
    std::string system = row.optional_text("system");
    if (system.empty()) system = options.system;
    if (!system.empty()) {
      chat.messages.insert(chat.messages.begin(), make_message("system", system));
      ++chat.prompt_messages;
    }
  }
  const std::string tool_column = !row.has("tools") && row.has("functions") ? "functions" : "tools";
  if (Json tools = read_tools(row.take_extra(tool_column), tool_column, compat); !tools.is_null()) {
    chat.context["tools"] = std::move(tools);
  }
  for (const char* name : {"documents", "chat_template_kwargs"}) {
    if (Json value = unquoted(row.take_extra(name), name, compat); !value.is_null())
      chat.context[name] = std::move(value);
  }
  if (options.kind == RowKind::prompts || options.kind == RowKind::classes) {
    if (chat.messages.empty()) throw error("{} has no message", answer_column);
    return chat;
  }
  if (compat != CompatVersion::v1) {
    // Training on the whole chat would include the messages that are excluded.
    if (std::ranges::any_of(chat.messages, has_no_weight)) chat.trains_prompt = false;
    if (has_skipped_answer(chat)) return chat;
  }
  if (chat.trains_prompt ? !chat.messages.empty() : chat.has_answer()) return chat;
  throw error("{} has no answer by the assistant to train on", answer_column);
}

Sample read_conversation_row(Columns& row, const ColumnNames& names, const DataOptions& options) {
  ChatSample chat{.trains_prompt = !options.assistant_only_loss};
  chat.messages = row.messages(names[0]);
  return completed(std::move(chat), row, names[0], options);
}

Sample exchange_of(Json prompt, Json completion, Columns& row, const std::string& answer_column,
                   const DataOptions& options) {
  ChatSample chat{.prompt_messages = prompt.size(), .trains_prompt = !options.completion_only_loss};
  chat.messages = prompt.size() == 1 ? read_history(row, options.compat) : Json::array();
  // As in LLaMA-Factory, earlier answers are trained too, but not in a preference row.
  const bool trains_history = options.kind == RowKind::answers && !is_preference(answer_column);
  if (!chat.messages.empty()) chat.prompt_messages = trains_history ? 0 : chat.messages.size() + 1;
  for (Json& message : prompt) chat.messages.push_back(std::move(message));
  for (Json& message : completion) chat.messages.push_back(std::move(message));
  return completed(std::move(chat), row, answer_column, options);
}

Json only_message(std::string_view role, std::string_view content) {
  return Json::array({make_message(role, content)});
}

bool holds_only_texts(Columns& row, const ColumnNames& names) {
  return std::ranges::none_of(
      names, [&](const std::string& name) { return row.take(name).is_structured(); });
}

/// Makes a single-turn chat. An empty `answer` leaves only the prompt.
Sample single_turn(const std::string& prompt, const std::string& answer, Columns& row,
                   const std::string& answer_column, const DataOptions& options) {
  return exchange_of(only_message("user", prompt),
                     answer.empty() ? Json::array() : only_message("assistant", answer), row,
                     answer_column, options);
}

std::string answer_text(Columns& row, const ColumnNames& names) {
  return names.size() > 1 ? row.nonempty_text(names[1]) : "";
}

/// Joins `prompt` with the schema's answer, as a chat unless the options ask for plain text.
Sample exchange_of_texts(const std::string& prompt, Columns& row, const ColumnNames& names,
                         const DataOptions& options) {
  const std::string answer = answer_text(row, names);
  if (options.raw) return TextSample{prompt, answer, !options.completion_only_loss};
  return single_turn(prompt, answer, row, names.back(), options);
}

/// Reads a prompt and perhaps an answer, each of which is a text or a list of messages.
Sample read_question_row(Columns& row, const ColumnNames& names, const DataOptions& options) {
  if (holds_only_texts(row, names))
    return exchange_of_texts(row.nonempty_text(names[0]), row, names, options);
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
  Json completion = names.size() > 1 ? side(names[1], "assistant") : Json::array();
  // Preference rows often repeat the prompt in their answers.
  const auto is_the_question = [&](const Json& message) { return message == prompt.back(); };
  if (std::ranges::any_of(completion, is_the_question) && completion[0]["role"] != "assistant")
    prompt = Json::array();
  return exchange_of(std::move(prompt), std::move(completion), row, names.back(), options);
}

/// Reads a preference row with an implicit prompt: all but the last message, or part of the text.
Sample read_chosen_row(Columns& row, const ColumnNames& names, const DataOptions& options) {
  const Json& answer = row.take(names[0]);
  // LLaMA-Factory and Axolotl put one message, or its text, beside the conversation that it ends.
  if (answer.is_object() || (answer.is_string() && options.kind != RowKind::answers)) {
    for (const char* prompt : {"messages", "conversation"}) {
      if (row.has(prompt)) return read_question_row(row, {prompt, names[0]}, options);
    }
  }
  if (!answer.is_array()) return TextSample{.completion = row.nonempty_text(names[0])};
  ChatSample chat{.trains_prompt = !options.completion_only_loss};
  chat.messages = row.messages(names[0]);
  chat.prompt_messages = std::max<size_t>(chat.messages.size(), 1) - 1;
  return completed(std::move(chat), row, names[0], options);
}

Sample read_completion_row(Columns& row, const ColumnNames& names, const DataOptions& options) {
  // Only a chat has a place for a system message.
  if (!holds_only_texts(row, names) || !options.system.empty())
    return read_question_row(row, names, options);
  return TextSample{row.nonempty_text(names[0]), answer_text(row, names),
                    !options.completion_only_loss};
}

/// Reads a prompt alone. A text becomes a chat if SFT would read the row as one.
Sample read_prompt_row(Columns& row, const ColumnNames& names, const DataOptions& options) {
  const bool is_chat = (row.has("response") && !row.has("completion")) || row.has("messages") ||
                       row.untaken("chosen").is_structured() ||
                       row.untaken("completion").is_structured();
  return (is_chat ? read_question_row : read_completion_row)(row, names, options);
}

Sample read_alpaca_row(Columns& row, const ColumnNames& names, const DataOptions& options) {
  std::string prompt = row.nonempty_text(names[0]);
  for (const char* name : {"input", "context"}) {
    if (const std::string more = row.optional_text(name); !trim(more).empty())
      prompt += "\n\n" + more;
  }
  return exchange_of_texts(prompt, row, names, options);
}

Sample read_context_row(Columns& row, const ColumnNames& names, const DataOptions& options) {
  if (!holds_only_texts(row, names)) return read_question_row(row, names, options);
  const std::string context = row.optional_text("context");
  const std::string prompt =
      (trim(context).empty() ? "" : context + "\n\n") + row.nonempty_text(names[0]);
  return exchange_of_texts(prompt, row, names, options);
}

Sample read_input_row(Columns& row, const ColumnNames& names, const DataOptions& options) {
  if (row.mentions("instruction")) throw error("instruction is missing or null");
  return read_question_row(row, names, options);
}

Sample read_text_row(Columns& row, const ColumnNames& names, const DataOptions& options) {
  const std::string text = row.nonempty_text(names[0]);
  const std::string& marker = options.response_template;
  const bool is_prompt = options.kind == RowKind::prompts;
  if (marker.empty() && !is_prompt) return TextSample{.completion = text};
  const size_t at = marker.empty() ? text.size() : text.rfind(marker);
  if (at == std::string::npos) {
    throw error("{} does not contain --response-template '{}'", names[0], shortened(marker))
        .cure("give the text that precedes each answer{}",
              marker.find("\\n") != std::string::npos ? "; a shell writes a line break as $'\\n'"
                                                      : "");
  }
  const std::string prompt = text.substr(0, at + marker.size());
  const std::string answer = text.substr(prompt.size());
  if (!is_prompt && trim(answer).empty())
    throw error("{} has nothing after --response-template", names[0]);
  if (options.system.empty()) return TextSample{prompt, answer, !options.completion_only_loss};
  return single_turn(prompt, std::string(trim(answer)), row, names[0], options);
}

/// Reads a text or a chat to classify.
Sample read_whole_row(Columns& row, const ColumnNames& names, const DataOptions& options) {
  const Json& value = row.take(names[0]);
  if (value.is_array() && !value.empty() &&
      (value[0].contains("role") || value[0].contains("from")))
    return read_conversation_row(row, names, options);
  return TextSample{.completion = row.nonempty_text(names[0])};
}

Schema text_schema(const DataOptions& options) {
  return {{options.dataset_text_field.empty() ? "text" : options.dataset_text_field},
          read_text_row,
          /*is_text=*/true};
}

std::vector<Schema> preference_schemas(const DataOptions& options) {
  if (const std::string prompt = prompt_column(options); !prompt.empty())
    return {{{prompt, "chosen"}, read_question_row}};
  return {{{"prompt", "chosen"}, read_completion_row},
          {{"instruction", "chosen"}, read_alpaca_row},
          {{"question", "chosen"}, read_question_row},
          {{"input", "chosen"}, read_question_row},
          {{"conversations", "chosen"}, read_question_row},
          {{"chosen"}, read_chosen_row},
          {{"input", "preferred_output"}, read_question_row}};
}

/// Adds the schema of plain text, which comes first if an option asks for it.
std::vector<Schema> with_text_schema(std::vector<Schema> schemas, const DataOptions& options) {
  const bool is_asked_for =
      !options.dataset_text_field.empty() || !options.response_template.empty();
  schemas.insert(is_asked_for ? schemas.begin() : schemas.end(), text_schema(options));
  return schemas;
}

std::vector<Schema> answer_schemas(const DataOptions& options) {
  const std::string prompt = prompt_column(options);
  if (const std::string answer = completion_column(options); !answer.empty())
    return {{{prompt, answer}, read_question_row}};
  if (prompt.empty() && names_columns(options)) return {text_schema(options)};
  std::vector<Schema> schemas = preference_schemas(options);
  if (!prompt.empty()) {
    schemas.push_back({{prompt, "completion"}, read_question_row});
    return schemas;
  }
  schemas.insert(schemas.end(), {{{"messages"}, read_conversation_row},
                                 {{"conversations"}, read_conversation_row},
                                 {{"conversation"}, read_conversation_row},
                                 {{"prompt", "completion"}, read_completion_row},
                                 {{"question", "answer"}, read_context_row},
                                 {{"instruction", "output"}, read_alpaca_row},
                                 {{"instruction", "response"}, read_alpaca_row},
                                 {{"instruction", "answer"}, read_alpaca_row},
                                 {{"question", "response"}, read_context_row},
                                 {{"prompt", "response"}, read_question_row},
                                 {{"input", "output"}, read_input_row}});
  return with_text_schema(std::move(schemas), options);
}

std::vector<Schema> prompt_schemas(const DataOptions& options) {
  if (const std::string prompt = prompt_column(options); !prompt.empty())
    return {{{prompt}, read_question_row}};
  if (names_columns(options)) return {text_schema(options)};
  return with_text_schema({{{"prompt"}, read_prompt_row},
                           {{"messages"}, read_conversation_row},
                           {{"conversations"}, read_conversation_row},
                           {{"conversation"}, read_conversation_row},
                           {{"instruction"}, read_alpaca_row},
                           {{"question"}, read_context_row},
                           {{"problem"}, read_context_row},
                           {{"query"}, read_context_row},
                           {{"input"}, read_input_row},
                           {{"chosen"}, read_chosen_row}},
                          options);
}

std::vector<Schema> class_schemas(const DataOptions& options) {
  const std::string prompt = prompt_column(options);
  if (names_columns(options))
    return {{{prompt.empty() ? options.dataset_text_field : prompt}, read_whole_row}};
  return {{{"text"}, read_whole_row, /*is_text=*/true},
          {{"messages"}, read_conversation_row},
          {{"conversations"}, read_conversation_row},
          {{"conversation"}, read_conversation_row},
          {{"sentence"}, read_whole_row, /*is_text=*/true}};
}

}  // namespace

std::vector<Schema> schemas_to_try(const DataOptions& options) {
  if (options.kind == RowKind::prompts) return prompt_schemas(options);
  if (options.kind == RowKind::classes) return class_schemas(options);
  return group_size(options.kind) == 2 ? preference_schemas(options) : answer_schemas(options);
}

bool names_columns(const ColumnOptions& options) {
  // TRL's config files name the field "text" whatever the schema of their rows.
  return !prompt_column(options).empty() ||
         (!options.dataset_text_field.empty() && options.dataset_text_field != "text");
}

bool is_preference(std::string_view schema) {
  return schema.ends_with("chosen") || schema.ends_with("preferred_output");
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
  // These hold the prompt of a pair whose schema names only `chosen`.
  if (group_size(options.kind) == 2 && (plain == "messages" || plain == "conversation"))
    return true;
  return std::ranges::any_of(schemas_to_try(options), [&](const Schema& schema) {
    return std::ranges::count(schema.names, plain, normalized_name) > 0;
  });
}

}  // namespace kbit::train
