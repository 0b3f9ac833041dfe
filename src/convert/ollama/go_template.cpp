#include "convert/ollama/go_template.h"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "base/strings.h"
#include "convert/ollama/go_json.h"

namespace kbit::ollama {
namespace {

constexpr std::array kPartNames{"start", "question", "answer", "call", "result"};

using Gaps = std::vector<std::pair<Situation, std::string>>;

std::string condition_for(int aspect, int value) {
  switch (aspect) {
    case previous:
      return fmt::format("eq $previous \"{}\"", kPartNames.at(value));
    case place:
      if (value == earlier) return "ne $i $lastQuestion";
      return value == last_message ? "eq $i $lastMessage"
                                   : "and (eq $i $lastQuestion) (ne $i $lastMessage)";
    case has_system:
      return "$.System";
    case has_tools:
      return "$.Tools";
    default:
      return value == switched_on ? "and $.IsThinkSet $.Think" : "and $.IsThinkSet (not $.Think)";
  }
}

/// Whether the text depends on `aspect`, given the values of all later aspects.
bool depends_on(const Gaps& gaps, int aspect) {
  std::map<Situation, std::string_view> seen;
  for (const auto& [situation, text] : gaps) {
    Situation later = situation;
    std::fill_n(later.begin(), aspect + 1, 0);
    if (seen.try_emplace(later, text).first->second != text) return true;
  }
  return false;
}

class TemplateWriter {
 public:
  explicit TemplateWriter(const ChatOutline& outline) : outline_(outline) {}

  std::string write() {
    write_messages();
    const std::string body = std::exchange(go_, {}).code();
    write_hints();
    write_definitions();
    if (body.find("$last") != std::string::npos) {
      go_.act("$lastQuestion := 0");
      go_.act("$lastMessage := 0");
      go_.raw(R"({{- range $i, $_ := .Messages }}{{ $lastMessage = $i }})"
              R"({{ if eq .Role "user" }}{{ $lastQuestion = $i }}{{ end }}{{ end -}})");
    }
    return go_.code() + body;
  }

 private:
  std::string gap(Part from, Part to) const {
    const auto found = outline_.between.find({to, from, earlier, 0, 1, unsaid});
    return found != outline_.between.end() ? found->second : "";
  }

  /// Writes dead branches, from which Ollama infers how tool calls and thinking are marked in
  /// output.
  void write_hints() {
    if (outline_.tools) {
      std::string tag = gap(question, call);
      // The model writes only what follows its prompt.
      const std::string prompt = gap(question, end);
      const bool follows = tag.starts_with(prompt);
      tag.erase(0, follows ? prompt.size() : std::min(tag.size(), gap(question, answer).size()));
      tag = trim(tag.substr(0, tag.find_first_of("{\"\n", tag.find_first_not_of(" \n"))));
      std::erase_if(tag, [](unsigned char c) { return c < ' '; });
      go_.raw(fmt::format("{{{{- if false }}}}{{{{ if .ToolCalls }}}}{}{{{{ end }}}}{{{{ end -}}}}",
                          tag));
    }
    if (outline_.can_think) {
      go_.raw(
          "{{- if false }}{{ range .Messages }}<think>{{ .Thinking }}</think>{{ end }}{{ end -}}");
    }
  }

  void write_definitions() {
    if (!outline_.tools) return;
    const ToolsOutline& tools = *outline_.tools;
    GoJson(go_, tools.style).define_value("value");
    if (tools.argument_style.spaced != tools.style.spaced)
      GoJson(go_, tools.argument_style).define_value("arguments");
    go_.open(R"(define "tools")");
    go_.open("range $i, $_ := .");
    go_.raw(
        fmt::format("{{{{- if $i }}}}{{{{ {} }}}}{{{{ end -}}}}", go_quoted(tools.between_tools)));
    GoJson(go_, tools.style).tool(tools.is_bare);
    go_.close();
    go_.close();
  }

  void write_text(std::string_view text, Part to) {
    const std::array<std::pair<std::string_view, std::string_view>, 4> slots{
        {{kSystemMark, "$.System"},
         {kToolsMark, R"(template "tools" $.Tools)"},
         {kPreviousIdMark, "$id"},
         {kNextIdMark, to == call ? ".ID" : ".ToolCallID"}}};
    while (true) {
      const auto [mark, action] =
          std::ranges::min(slots, {}, [&](const auto& slot) { return text.find(slot.first); });
      const size_t at = text.find(mark);
      go_.text(text.substr(0, at));
      if (at == std::string_view::npos) return;
      go_.act(action);
      text.remove_prefix(at + mark.size());
    }
  }

  /// Branches only on the aspects that change the text.
  void write_choice(const Gaps& gaps, Part to, int aspect) {
    if (aspect > thinking) return write_text(gaps.front().second, to);
    if (!depends_on(gaps, aspect)) return write_choice(gaps, to, aspect + 1);
    // The first value is the plain case, and also serves for situations that no sample had.
    std::map<int, Gaps, std::greater<>> by_value;
    for (const auto& entry : gaps) by_value[entry.first[aspect]].push_back(entry);
    if (aspect == previous && by_value.contains(start)) {
      auto opening = by_value.extract(start);
      opening.key() = end;
      by_value.insert(std::move(opening));
    }
    for (const auto& [value, some] : by_value) {
      const std::string condition = condition_for(aspect, some.front().first[aspect]);
      if (value == by_value.begin()->first) {
        go_.open("if " + condition);
      } else {
        go_.otherwise(value == by_value.rbegin()->first ? "" : condition);
      }
      write_choice(some, to, aspect + 1);
    }
    go_.close();
  }

  void write_gap(Part to) {
    Gaps gaps;
    for (const auto& entry : outline_.between) {
      if (entry.first[next] == to) gaps.emplace_back(entry);
    }
    if (!gaps.empty()) write_choice(gaps, to, previous);
  }

  void write_part(Part part, std::string_view content) {
    write_gap(part);
    go_.act(content);
    go_.act(fmt::format("$previous = \"{}\"", kPartNames.at(part)));
  }

  void write_calls_and_results(const ToolsOutline& tools) {
    go_.open("range .ToolCalls");
    write_part(call, ".Function.Name");
    go_.text(tools.between_name_and_arguments);
    go_.act(fmt::format(R"(template "{}" .Function.Arguments)",
                        tools.argument_style.spaced == tools.style.spaced ? "value" : "arguments"));
    if (uses_ids()) go_.act("$id = .ID");
    go_.close();
    go_.otherwise(R"(eq .Role "tool")");
    write_part(result, tools.quotes_results ? R"(printf "%q" .Content)" : ".Content");
    if (uses_ids()) go_.act("$id = .ToolCallID");
  }

  bool uses_ids() const {
    return std::ranges::any_of(outline_.between, [](const auto& entry) {
      return entry.second.find(kPreviousIdMark) != std::string::npos;
    });
  }

  void write_messages() {
    const std::optional<ToolsOutline>& tools = outline_.tools;
    go_.act(R"($previous := "start")");
    if (uses_ids()) go_.act("$id := \"\"");
    go_.open("range $i, $_ := .Messages");
    go_.open(R"(if eq .Role "assistant")");
    if (tools) {
      go_.open(tools->keeps_text_beside_calls ? "if or .Content (not .ToolCalls)"
                                              : "if not .ToolCalls");
    }
    write_part(answer, ".Content");
    if (tools) {
      go_.close();
      write_calls_and_results(*tools);
    }
    go_.otherwise(R"(ne .Role "system")");
    write_part(question, ".Content");
    go_.close();
    go_.close();
    // A chat that ends in an assistant message continues that message.
    go_.open(R"(if ne $previous "answer")");
    write_gap(end);
    go_.close();
  }

  const ChatOutline& outline_;
  GoCode go_;
};

}  // namespace

std::string go_template(ChatOutline outline, std::string_view start_token) {
  for (auto& [situation, text] : outline.between) {
    if (situation[previous] == start && text.starts_with(start_token))
      text.erase(0, start_token.size());
  }
  return TemplateWriter(outline).write();
}

}  // namespace kbit::ollama
