#include "train/data/shapes.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "base/error.h"
#include "base/shell.h"
#include "base/strings.h"
#include "train/data/messages.h"

namespace kbit::train {
namespace {

/// Tables hold a list of messages as a string. Gives null for any other value.
Json messages_in_string(const Json& value, const std::string& name) {
  if (!value.is_string()) return {};
  const std::string_view text = trim(value.get_ref<const std::string&>());
  if (!text.starts_with('[') || !trim(text.substr(1)).starts_with('{')) return {};
  const auto has = [&](std::string_view part) { return text.find(part) != text.npos; };
  if (text.starts_with("[{'") && (has("'role'") || has("'from'"))) {
    throw error("{} is a list of messages as Python prints it, not as JSON", name)
        .cure("{}", kCureForTables);
  }
  return has(R"("role")") || has(R"("from")") ? unquoted(value, name) : Json();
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
  explicit Columns(const Json& row) {
    for (const auto& [name, value] : row.items()) all_.push_back({name, plain_name(name), &value});
  }

  bool mentions(const std::string& name) { return find(name) != nullptr; }
  bool has(const std::string& name) {
    const Column* column = find(name);
    return column != nullptr && !column->value->is_null();
  }
  const Json& take(const std::string& name) {
    static const Json kNull;
    Column* column = find(name);
    if (column == nullptr) return kNull;
    if (!std::exchange(column->is_taken, true))
      column->messages = messages_in_string(*column->value, name);
    return column->messages.is_null() ? *column->value : column->messages;
  }
  std::string text(const std::string& name) { return read_text(take(name), name); }
  std::string optional_text(const std::string& name) {
    return take(name).is_null() ? "" : text(name);
  }
  std::string nonempty_text(const std::string& name) {
    std::string value = text(name);
    if (trim(value).empty()) throw error("{} is empty", name);
    return value;
  }
  Json messages(const std::string& name) { return read_messages(take(name), name); }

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

  /// By its very name, or else by its plain one.
  Column* find(const std::string& name) {
    auto found = std::ranges::find(all_, name, &Column::name);
    if (found != all_.end()) return &*found;
    const std::string plain = plain_name(name);
    if (std::ranges::count(all_, plain, &Column::plain) > 1)
      throw error("the row has two columns that read as '{}'", plain);
    found = std::ranges::find(all_, plain, &Column::plain);
    return found != all_.end() ? &*found : nullptr;
  }

  std::vector<Column> all_;
};

struct Shape {
  /// The columns that every such row has.
  std::vector<std::string> names;
  Sample (*read)(Columns& row, const std::vector<std::string>& names, const DataOptions& options);
};

/// Adds the columns that any chat may have.
Sample completed(ChatSample chat, Columns& row, const std::string& answer_column) {
  const bool has_system = !chat.messages.empty() && chat.messages[0]["role"] == "system";
  if (const std::string system = has_system ? "" : row.optional_text("system"); !system.empty()) {
    chat.messages.insert(chat.messages.begin(), make_message("system", system));
    ++chat.prompt_messages;
  }
  const std::string tool_column = !row.has("tools") && row.has("functions") ? "functions" : "tools";
  if (Json tools = read_tools(row.take(tool_column), tool_column); !tools.is_null()) {
    chat.context["tools"] = std::move(tools);
  }
  for (const char* name : {"documents", "chat_template_kwargs"}) {
    if (Json value = unquoted(row.take(name), name); !value.is_null())
      chat.context[name] = std::move(value);
  }
  for (size_t i = 0; i < chat.messages.size(); ++i) {
    if (chat.trains_prompt || chat.is_answer(i)) return chat;
  }
  throw error("{} has no answer by the assistant to train on", answer_column);
}

Sample conversation_shape(Columns& row, const std::vector<std::string>& names,
                          const DataOptions& options) {
  ChatSample chat{.trains_prompt = !options.assistant_only_loss};
  chat.messages = row.messages(names[0]);
  return completed(std::move(chat), row, names[0]);
}

Sample exchange_of(Json prompt, Json completion, Columns& row, const std::string& answer_column,
                   const DataOptions& options) {
  ChatSample chat{.prompt_messages = prompt.size(), .trains_prompt = !options.completion_only_loss};
  chat.messages = std::move(prompt);
  for (Json& message : completion) chat.messages.push_back(std::move(message));
  return completed(std::move(chat), row, answer_column);
}

Json only_message(std::string_view role, std::string_view content) {
  return Json::array({make_message(role, content)});
}

/// Each of two columns holds a text or a list of messages.
Sample question_shape(Columns& row, const std::vector<std::string>& names,
                      const DataOptions& options) {
  const auto side = [&](const std::string& name, std::string_view role) {
    const Json& value = row.take(name);
    if (value.contains("messages")) return read_messages(value["messages"], name + ".messages");
    if (value.is_object() && (value.contains("role") || value.contains("from")))
      return read_messages(Json::array({value}), name);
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

/// Where a preference row has no prompt, that is all but the last message, or part of the text.
Sample chosen_shape(Columns& row, const std::vector<std::string>& names,
                    const DataOptions& options) {
  if (!row.take(names[0]).is_array()) return TextSample{.completion = row.nonempty_text(names[0])};
  ChatSample chat{.trains_prompt = !options.completion_only_loss};
  chat.messages = row.messages(names[0]);
  chat.prompt_messages = std::max<size_t>(chat.messages.size(), 1) - 1;
  return completed(std::move(chat), row, names[0]);
}

Sample completion_shape(Columns& row, const std::vector<std::string>& names,
                        const DataOptions& options) {
  if (row.take(names[0]).is_structured() || row.take(names[1]).is_structured()) {
    return question_shape(row, names, options);
  }
  return TextSample{row.nonempty_text(names[0]), row.nonempty_text(names[1]),
                    !options.completion_only_loss};
}

Sample alpaca_shape(Columns& row, const std::vector<std::string>& names,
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

Sample context_shape(Columns& row, const std::vector<std::string>& names,
                     const DataOptions& options) {
  const bool is_text = !row.take(names[0]).is_structured() && !row.take(names[1]).is_structured();
  if (!is_text) return question_shape(row, names, options);
  const std::string context = row.optional_text("context");
  const std::string prompt =
      (trim(context).empty() ? "" : context + "\n\n") + row.nonempty_text(names[0]);
  return exchange_of(only_message("user", prompt),
                     only_message("assistant", row.nonempty_text(names[1])), row, names[1],
                     options);
}

Sample input_shape(Columns& row, const std::vector<std::string>& names,
                   const DataOptions& options) {
  if (row.mentions("instruction")) throw error("instruction is missing or null");
  return question_shape(row, names, options);
}

Sample text_shape(Columns& row, const std::vector<std::string>& names,
                  const DataOptions& /*options*/) {
  return TextSample{.completion = row.nonempty_text(names[0])};
}

std::vector<Shape> shapes_to_try(const DataOptions& options) {
  if (!options.prompt_field.empty()) {
    return {{{options.prompt_field, options.completion_field}, question_shape}};
  }
  // TRL's files name "text" whatever the shape of their rows.
  if (!options.dataset_text_field.empty() && options.dataset_text_field != "text") {
    return {{{options.dataset_text_field}, text_shape}};
  }
  std::vector<Shape> shapes{
      {{"prompt", "chosen"}, completion_shape},        {{"instruction", "chosen"}, alpaca_shape},
      {{"question", "chosen"}, question_shape},        {{"input", "chosen"}, question_shape},
      {{"conversations", "chosen"}, question_shape},   {{"chosen"}, chosen_shape},
      {{"input", "preferred_output"}, question_shape}, {{"messages"}, conversation_shape},
      {{"conversations"}, conversation_shape},         {{"conversation"}, conversation_shape},
      {{"prompt", "completion"}, completion_shape},    {{"question", "answer"}, context_shape},
      {{"instruction", "output"}, alpaca_shape},       {{"instruction", "response"}, alpaca_shape},
      {{"instruction", "answer"}, alpaca_shape},       {{"question", "response"}, context_shape},
      {{"prompt", "response"}, question_shape},        {{"input", "output"}, input_shape}};
  shapes.insert(options.dataset_text_field.empty() ? shapes.end() : shapes.begin(),
                {{"text"}, text_shape});
  return shapes;
}

/// The options for the row's two longest texts, in their order unless their names tell.
std::string suggested_options(const Json& row) {
  std::vector<std::pair<size_t, std::string>> texts;
  for (const auto& [name, value] : row.items()) {
    if (value.is_string() || value.is_array()) texts.emplace_back(value.dump().size(), name);
  }
  if (texts.size() > 2) {
    std::vector<std::pair<size_t, std::string>> sorted = texts;
    std::ranges::sort(sorted, std::greater());
    std::erase_if(texts, [&](const auto& text) { return text < sorted[1]; });
  }
  if (texts.size() == 1) return "--dataset-text-field " + shell_quoted(shortened(texts[0].second));
  const auto is_answer = [](const std::string& name) {
    return std::ranges::any_of(
        std::array{"answer", "output", "response", "completion", "reply", "target"},
        [&](const char* word) { return plain_name(name).find(word) != std::string::npos; });
  };
  if (texts.size() == 2 && is_answer(texts[0].second) && !is_answer(texts[1].second))
    std::swap(texts[0], texts[1]);
  if (texts.empty()) return "--prompt-field NAME --completion-field NAME";
  return fmt::format("--prompt-field {} --completion-field {}",
                     shell_quoted(shortened(texts[0].second)),
                     shell_quoted(shortened(texts[1].second)));
}

Error unknown_shape(const Json& row, Columns& columns, std::span<const Shape> shapes) {
  const bool may_be_data = std::ranges::any_of(
      row.get_ref<const Json::object_t&>(),
      [](const auto& item) { return item.first.find_first_of(" ?.") != std::string::npos; });
  const std::string cure = fmt::format(
      "{}name the columns to train on, as in {}",
      may_be_data ? "if the first row is data, add a header or give --sample-by line; else " : "",
      suggested_options(row));
  const auto has = [&](const std::string& name) { return columns.has(name); };
  std::vector<std::string> names;
  for (const auto& [name, value] : row.items()) names.push_back(shortened(name));
  for (const Shape& shape : shapes) {
    const bool is_asked_for = shapes.size() == 1;
    if (!is_asked_for &&
        (is_preference(shape.names.back()) || std::ranges::none_of(shape.names, has)))
      continue;
    return Error{fmt::format("{} is missing or null, among the columns [{}]",
                             *std::ranges::find_if_not(shape.names, has), first_few(names)),
                 cure};
  }
  return Error{
      fmt::format("the columns [{}] make none of the known shapes, such as messages, prompt "
                  "and completion, instruction and output, or text",
                  first_few(names)),
      cure};
}

}  // namespace

ShapedRow read_sample(const Json& row, const DataOptions& options) {
  const std::vector<Shape> shapes = shapes_to_try(options);
  if (is_whole_table(row))
    throw error("the row holds whole columns, not one example").cure("{}", kCureForTables);
  Columns columns(row);
  if (columns.has("completion") && columns.mentions("label") && field_of(row, "label") == false)
    throw error("label is false, which marks an answer that is not to be learned");
  const auto has = [&](const std::string& name) { return columns.has(name); };
  const auto shape = std::ranges::find_if(
      shapes, [&](const Shape& candidate) { return std::ranges::all_of(candidate.names, has); });
  if (shape == shapes.end()) throw unknown_shape(row, columns, shapes);
  return {shape->read(columns, shape->names, options),
          fmt::format("{}", fmt::join(shape->names, " and ")), columns.unused()};
}

bool is_preference(std::string_view shape) {
  return shape.ends_with("chosen") || shape.ends_with("preferred_output");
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

bool has_a_shape(std::span<const std::string> columns, const DataOptions& options) {
  const auto has = [&](const std::string& name) {
    return std::ranges::count(columns, plain_name(name), plain_name) > 0;
  };
  return std::ranges::any_of(shapes_to_try(options), [&](const Shape& shape) {
    return std::ranges::all_of(shape.names, has);
  });
}

bool is_known_column(std::string_view name, const DataOptions& options) {
  const std::string plain = plain_name(name);
  if (plain == "tools" || plain == "functions" || plain == "documents" || plain == "rejected" ||
      plain == "non_preferred_output")
    return true;
  return std::ranges::any_of(shapes_to_try(options), [&](const Shape& shape) {
    return std::ranges::count(shape.names, plain, plain_name) > 0;
  });
}

}  // namespace kbit::train
