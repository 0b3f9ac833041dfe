// Go template code that writes JSON as a Jinja template does.
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "convert/ollama/chat_outline.h"
#include "convert/ollama/go_code.h"

namespace kbit::ollama {

/// Ollama's own `json` leaves no spaces, which is not what the model was trained on.
class GoJson {
 public:
  GoJson(GoCode& go, JsonStyle style) : go_(go), style_(style) {}

  /// Defines `name`, which writes any value on one line.
  void define_value(std::string_view name) const {
    const std::string comma = go_quoted(style_.spaced ? ", " : ",");
    go_.open(fmt::format("define {}", go_quoted(name)));
    go_.act(R"($type := printf "%T" .)");
    go_.act("$gap := \"\"");
    go_.open(R"(if eq $type "string")");
    go_.act(R"(printf "%q" .)");
    go_.otherwise(R"(eq $type "[]interface {}" "[]string")");
    go_.raw(fmt::format(R"({{{{- "[" }}}}{{{{ range . }}}}{{{{ $gap }}}}{{{{ $gap = {} }}}})"
                        R"({{{{ template "{}" . }}}}{{{{ end }}}}{{{{ "]" -}}}})",
                        comma, name));
    go_.otherwise(R"(eq $type "map[string]interface {}" "template.templateArgs")");
    go_.raw(fmt::format(R"({{{{- "{{" }}}}{{{{ range $key, $value := . }}}}{{{{ $gap }}}})"
                        R"({{{{ $gap = {} }}}}{{{{ printf "%q{}" $key }}}})"
                        R"({{{{ template "{}" $value }}}}{{{{ end }}}}{{{{ "}}" -}}}})",
                        comma, colon(), name));
    go_.otherwise();
    go_.act("json .");
    go_.close();
    go_.close();
  }

  /// Writes the tool at the dot, with its keys in the usual order.
  void tool(bool is_bare) const {
    const int depth = is_bare ? 1 : 2;
    if (!is_bare) go_.text(first_key(1, "type") + "\"function\"" + key(1, "function"));
    member(first_key(depth, "name"), ".Function.Name");
    member(key(depth, "description"), ".Function.Description");
    go_.open("with .Function.Parameters");
    member(key(depth, "parameters") + first_key(depth + 1, "type"), ".Type");
    go_.text(key(depth + 1, "properties") + "{");
    properties(depth + 2);
    list(depth + 1, "required", ".Required");
    go_.close();
    go_.text(line(depth) + "}" + line(depth - 1) + "}" + (is_bare ? "" : line(0) + "}"));
  }

 private:
  std::string_view colon() const { return style_.spaced ? ": " : ":"; }
  std::string line(int depth) const {
    return style_.indent != 0 ? fmt::format("\n{:{}}", "", depth * style_.indent) : "";
  }
  std::string comma(int depth) const {
    return (style_.spaced && style_.indent == 0 ? ", " : ",") + line(depth);
  }
  std::string key(int depth, std::string_view name) const {
    return fmt::format("{}\"{}\"{}", comma(depth), name, colon());
  }
  /// The first key of an object, with its opening brace.
  std::string first_key(int depth, std::string_view name) const {
    return fmt::format("{{{}\"{}\"{}", line(depth), name, colon());
  }

  void member(std::string_view before, std::string_view value) const {
    go_.text(before);
    go_.act(fmt::format(R"(template "value" {})", value));
  }

  void list(int depth, std::string_view name, std::string_view field) const {
    go_.open(fmt::format("with {}", field));
    go_.text(key(depth, name) + "[" + line(depth + 1));
    go_.raw(fmt::format(R"({{{{- range $n, $item := . }}}}{{{{ if $n }}}}{{{{ {} }}}}{{{{ end }}}})"
                        R"({{{{ template "value" $item }}}}{{{{ end -}}}})",
                        go_quoted(comma(depth + 1))));
    go_.text(line(depth) + "]");
    go_.close();
  }

  void properties(int depth) const {
    go_.act("$gap := " + go_quoted(line(depth)));
    go_.open("range $name, $_ := .Properties");
    go_.act(fmt::format(R"(printf "%s%q{}" $gap $name)", colon()));
    go_.act("$gap = " + go_quoted(comma(depth)));
    go_.open("if .Type");
    member(first_key(depth + 1, "type"), ".Type");
    for (const auto& [name, field] :
         {std::pair{"items", ".Items"}, std::pair{"description", ".Description"},
          std::pair{"properties", ".Properties"}}) {
      go_.open(fmt::format("with {}", field));
      member(key(depth + 1, name), ".");
      go_.close();
    }
    list(depth + 1, "enum", ".Enum");
    go_.text(line(depth) + "}");
    go_.otherwise();
    go_.act("json .");
    go_.close();
    go_.close();
    if (style_.indent != 0)
      go_.raw(fmt::format("{{{{- if .Properties }}}}{{{{ {} }}}}{{{{ end -}}}}",
                          go_quoted(line(depth - 1))));
    go_.text("}");
  }

  GoCode& go_;
  JsonStyle style_;
};

}  // namespace kbit::ollama
