#include "convert/ollama/chat_outline.h"

#include <utility>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/strings.h"

namespace kbit::ollama {
namespace {

// A letter for each part: question, answer, call and result. A call joins the answer or the call
// before it, in one message.
constexpr std::array kPlainChats{"q", "qaq", "qaqaq"};
constexpr std::array kChatsWithCalls{"qcr",   "qcrcr", "qccrr", "qacr",   "qcracr",
                                     "qcraq", "qcrq",  "qaqcr", "qcraqaq"};
// Ollama drops the oldest messages of a chat that outgrows its context, so any part can come first.
constexpr std::array kCutChats{"aq", "craq", "raq"};
constexpr std::array kJsonStyles{JsonStyle{}, JsonStyle{false}, JsonStyle{true, 2},
                                 JsonStyle{true, 4}};

Part part_named(char letter) {
  return static_cast<Part>(std::string_view(" qacr").find(letter));
}

std::string text_mark(size_t part) {
  return fmt::format("kbitText{}Mark", part);
}

/// Mistral's templates insist on nine letters or digits.
std::string id_mark(size_t part) {
  return fmt::format("kbitId{:03}", part);
}

/// The backslash reveals whether the template quotes tool results as JSON.
std::string result_mark(size_t part) {
  return text_mark(part) + "\\";
}

Json sample_arguments() {
  return {{"first", "one"}, {"second", 2}};
}

Json sample_tool(int number) {
  Json tool = Json::parse(R"({"type": "function", "function": {"name": "", "description": "Does",
      "parameters": {"type": "object", "properties": {"first": {"type": "string",
      "description": "One"}}, "required": ["first"]}}})");
  tool["function"]["name"] = fmt::format("kbitTool{}Mark", number);
  return tool;
}

/// Works only for the samples, whose strings hold no commas or colons.
std::string dump_as(const Json& value, JsonStyle style) {
  if (style.indent != 0) return value.dump(style.indent);
  const std::string text = value.dump();
  return style.spaced ? replace_all(replace_all(text, ",", ", "), ":", ": ") : text;
}

Json sample_messages(std::string_view chat) {
  Json messages = Json::array();
  for (size_t i = 0; i < chat.size(); ++i) {
    const Part part = part_named(chat[i]);
    if (part == result) {
      messages.push_back(
          {{"role", "tool"}, {"content", result_mark(i)}, {"tool_call_id", id_mark(i)}});
    } else if (part != call) {
      messages.push_back(
          {{"role", part == question ? "user" : "assistant"}, {"content", text_mark(i)}});
    } else {
      if (messages.empty() || messages.back()["role"] != "assistant")
        messages.push_back({{"role", "assistant"}, {"content", ""}});
      messages.back()["tool_calls"].push_back(
          {{"id", id_mark(i)},
           {"type", "function"},
           {"function", {{"name", text_mark(i)}, {"arguments", sample_arguments()}}}});
    }
  }
  return messages;
}

/// Removes `text` up to the end of `mark`, and returns what preceded `mark`.
std::optional<std::string> cut_at(std::string& text, std::string_view mark) {
  const size_t at = text.find(mark);
  if (at == std::string::npos) return {};
  std::string before = text.substr(0, at);
  text.erase(0, at + mark.size());
  return before;
}

class Prober {
 public:
  explicit Prober(const text::ChatFormat& format) : format_(format) {}

  std::optional<ChatOutline> run() {
    const std::optional<std::string> plain = render("q", {});
    if (!plain || plain->find(text_mark(0)) == std::string::npos) return {};
    Situation with_system{};
    with_system[has_system] = 1;
    refuses_system_ = !render("q", with_system);
    find_tools();

    std::vector<Thinking> switches{unsaid};
    for (const Thinking choice : {switched_off, switched_on}) {
      Situation situation{};
      situation[thinking] = choice;
      const std::string text = render("qaq", situation).value_or("");
      if (text == render("qaq", {})) continue;
      switches = {unsaid, switched_off, switched_on};
      outline_.can_think = format_.template_source().find("</think>") != std::string::npos;
    }
    bool is_exact = true;
    bool has_exact_calls = true;
    for (const Thinking choice : switches) {
      for (int variant = 0; variant < (outline_.tools ? 4 : 2); ++variant) {
        const Situation situation{0, 0, 0, variant % 2, variant / 2, choice};
        for (const char* chat : kPlainChats) is_exact &= record(chat, situation);
        if (outline_.tools) {
          for (const char* chat : kChatsWithCalls) has_exact_calls &= record(chat, situation);
        }
        record_other_openings(situation);
      }
    }
    if (!is_exact || !has_exact_calls) {
      outline_.warnings.push_back(fmt::format(
          "the chat template does more than the Modelfile's can, so in Ollama {} may get other "
          "prompts than in training",
          is_exact ? "chats with tool calls" : "longer chats"));
    }
    return std::move(outline_);
  }

 private:
  /// Returns nothing if the template rejects the chat.
  std::optional<std::string> render(std::string_view chat, const Situation& situation) const {
    Json request{{"messages", sample_messages(chat)}};
    Json& messages = request["messages"];
    if (situation[has_system] != 0 && refuses_system_) {
      messages[0]["content"] = fmt::format("{}\n\n{}", kSystemMark, text_mark(0));
    } else if (situation[has_system] != 0) {
      messages.insert(messages.begin(), Json{{"role", "system"}, {"content", kSystemMark}});
    }
    if (situation[has_tools] != 0) request["tools"] = Json::array({sample_tool(1), sample_tool(2)});
    if (situation[thinking] != unsaid)
      request["chat_template_kwargs"]["enable_thinking"] = situation[thinking] == switched_on;
    try {
      return format_.render(request).text;
    } catch (const Error&) {
      return {};
    }
  }

  bool find_list(const std::string& prompt, ToolsOutline& tools) {
    for (const bool is_bare : {false, true}) {
      for (const JsonStyle style : kJsonStyles) {
        const auto dumped = [&](int number) {
          return dump_as(is_bare ? sample_tool(number)["function"] : sample_tool(number), style);
        };
        std::string rest = prompt;
        if (!cut_at(rest, dumped(1))) continue;
        const std::optional<std::string> between = cut_at(rest, dumped(2));
        if (!between) continue;
        tools = {style, is_bare, *between};
        list_ = dumped(1) + *between + dumped(2);
        return true;
      }
    }
    return false;
  }

  static bool find_call(std::string prompt, ToolsOutline& tools) {
    if (!cut_at(prompt, text_mark(1))) return false;
    for (const JsonStyle style : kJsonStyles) {
      const std::optional<std::string> between = cut_at(prompt, dump_as(sample_arguments(), style));
      if (!between || style.indent != 0) continue;
      tools.argument_style = style;
      tools.between_name_and_arguments = *between;
      tools.quotes_results = prompt.find(Json(result_mark(2)).dump()) != std::string::npos;
      return prompt.find(result_mark(2)) != std::string::npos;
    }
    return false;
  }

  void find_tools() {
    Situation situation{};
    situation[has_tools] = 1;
    const std::string listed = render("q", situation).value_or("");
    if (listed.find("kbitTool1Mark") == std::string::npos) return;
    ToolsOutline tools;
    if (!find_list(listed, tools) || !find_call(render("qcr", situation).value_or(""), tools)) {
      outline_.warnings.emplace_back(
          "the chat template does not write tools and their calls as plain JSON, so the Modelfile "
          "has no tool calls; llama.cpp keeps them");
      return;
    }
    tools.keeps_text_beside_calls =
        render("qacr", situation).value_or("").find(text_mark(1)) != std::string::npos;
    outline_.tools = tools;
  }

  std::string as_written(Part part, size_t index) const {
    if (part != call && part != result) return text_mark(index);
    const ToolsOutline& tools = *outline_.tools;
    if (part == result)
      return tools.quotes_results ? Json(result_mark(index)).dump() : result_mark(index);
    return text_mark(index) + tools.between_name_and_arguments +
           dump_as(sample_arguments(), tools.argument_style);
  }

  /// Returns whether the chat agrees with all that were recorded before.
  bool record(std::string_view chat, Situation situation) {
    std::optional<std::string> rest = render(chat, situation);
    if (!rest) return true;
    if (!list_.empty()) rest = replace_all(*rest, list_, kToolsMark);
    bool agrees = true;
    const auto keep = [&](const std::string& gap, size_t index) {
      const std::string text = replace_all(replace_all(gap, id_mark(index), kNextIdMark),
                                           id_mark(index - 1), kPreviousIdMark);
      // Parts of the sample must not become parts of the template.
      const bool is_fixed = text.find("kbitText") == std::string::npos &&
                            text.find("kbitId") == std::string::npos &&
                            text.find("kbitTool1") == std::string::npos;
      agrees &= is_fixed && outline_.between.try_emplace(situation, text).first->second == text;
      situation[previous] = situation[next];
    };
    for (size_t i = 0; i < chat.size(); ++i) {
      const Part part = part_named(chat[i]);
      if (chat.substr(i).starts_with("ac") && !outline_.tools->keeps_text_beside_calls) continue;
      const std::optional<std::string> gap = cut_at(*rest, as_written(part, i));
      if (!gap) return false;
      situation[next] = part;
      situation[place] = earlier;
      if (i == chat.rfind('q'))
        situation[place] = i + 1 == chat.size() ? last_message : last_question;
      keep(*gap, i);
    }
    situation[next] = end;
    situation[place] = earlier;
    keep(*rest, chat.size());
    return agrees;
  }

  /// The opening holds the system message and the tools, so every part needs one. Where the
  /// template has none for a part, an empty question comes before it.
  void record_other_openings(Situation situation) {
    const auto gap = [&](Part from, Part to) {
      situation[previous] = from;
      situation[next] = to;
      const auto found = outline_.between.find(situation);
      return found != outline_.between.end() ? found->second : "";
    };
    for (const std::string_view chat : kCutChats) {
      const Part first = part_named(chat.front());
      if (first != answer && !outline_.tools) continue;
      std::string opening = gap(start, question);
      opening += gap(first == result ? call : question, first);
      situation[previous] = start;
      record(chat, situation);
      outline_.between.try_emplace(situation, opening);
    }
  }

  const text::ChatFormat& format_;
  /// Whether the template rejects system messages. Ollama cannot, so they then lead the first
  /// question.
  bool refuses_system_ = false;
  /// The sample tools, as the template writes them.
  std::string list_;
  ChatOutline outline_;
};

}  // namespace

std::optional<ChatOutline> ChatOutline::of(const text::ChatFormat& format) {
  return Prober(format).run();
}

}  // namespace kbit::ollama
