#include "train/data/shapes.h"

#include <algorithm>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "base/error.h"
#include "base/strings.h"
#include "train/data/messages.h"

namespace kbit::train {
namespace {

/// A row that remembers which of its columns were read.
class Columns {
 public:
  explicit Columns(const Json& row) : row_(row) {}

  const Json& take(const std::string& name) {
    taken_.insert(name);
    return field_of(row_, name);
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

  void add_unused(std::set<std::string>& unused) const {
    for (const auto& [name, value] : row_.items()) {
      if (!value.empty() && !taken_.contains(name)) unused.insert(name);
    }
  }

 private:
  const Json& row_;
  std::set<std::string> taken_;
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
  if (Json tools = read_tools(row.take("tools"), "tools"); !tools.is_null()) {
    chat.context["tools"] = std::move(tools);
  }
  for (const char* name : {"documents", "chat_template_kwargs"}) {
    if (const Json& value = row.take(name); !value.is_null()) chat.context[name] = value;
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
    return row.take(name).is_array() ? row.messages(name)
                                     : only_message(role, row.nonempty_text(name));
  };
  Json prompt = side(names[0], "user");
  return exchange_of(std::move(prompt), side(names[1], "assistant"), row, names[1], options);
}

Sample completion_shape(Columns& row, const std::vector<std::string>& names,
                        const DataOptions& options) {
  if (row.take(names[0]).is_array() || row.take(names[1]).is_array()) {
    return question_shape(row, names, options);
  }
  return TextSample{row.text(names[0]), row.nonempty_text(names[1]), !options.completion_only_loss};
}

Sample alpaca_shape(Columns& row, const std::vector<std::string>& names,
                    const DataOptions& options) {
  std::string prompt = row.nonempty_text(names[0]);
  if (const std::string input = row.optional_text("input"); !input.empty()) {
    prompt += "\n\n" + input;
  }
  return exchange_of(only_message("user", prompt),
                     only_message("assistant", row.nonempty_text(names[1])), row, names[1],
                     options);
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
  std::vector<Shape> shapes{{{"messages"}, conversation_shape},
                            {{"conversations"}, conversation_shape},
                            {{"prompt", "completion"}, completion_shape},
                            {{"question", "answer"}, question_shape},
                            {{"instruction", "output"}, alpaca_shape}};
  shapes.insert(options.dataset_text_field.empty() ? shapes.end() : shapes.begin(),
                {{"text"}, text_shape});
  return shapes;
}

Error unknown_shape(const Json& row, const std::vector<Shape>& shapes) {
  std::vector<std::string> columns;
  for (const auto& [name, value] : row.items()) columns.push_back(name);
  std::vector<std::string> wanted;
  wanted.reserve(shapes.size());
  for (const Shape& shape : shapes) {
    wanted.push_back(fmt::format("{}", fmt::join(shape.names, " and ")));
  }
  return error("the row has the columns [{}], but needs {}", fmt::join(columns, ", "),
               fmt::join(wanted, ", or "))
      .cure("name the columns with --prompt-field and --completion-field, or --dataset-text-field");
}

}  // namespace

Sample read_sample(const Json& row, const DataOptions& options, std::set<std::string>& unused) {
  const std::vector<Shape> shapes = shapes_to_try(options);
  const auto has = [&](const std::string& name) { return !field_of(row, name).is_null(); };
  const auto shape = std::ranges::find_if(
      shapes, [&](const Shape& candidate) { return std::ranges::all_of(candidate.names, has); });
  if (shape == shapes.end()) {
    for (const Shape& candidate : shapes) {
      if (std::ranges::none_of(candidate.names, has)) continue;
      throw Error(
          fmt::format("{} is missing or null", *std::ranges::find_if_not(candidate.names, has)),
          unknown_shape(row, shapes).cure());
    }
    throw unknown_shape(row, shapes);
  }
  Columns columns(row);
  Sample sample = shape->read(columns, shape->names, options);
  columns.add_unused(unused);
  return sample;
}

}  // namespace kbit::train
