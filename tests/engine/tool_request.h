// Gives one output to both the parser and the grammar of a tool call syntax.
#pragma once

#include <array>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "engine/grammar/answer.h"
#include "engine/grammar/matcher.h"
#include "engine/grammar/tool_types.h"
#include "text/family_templates.h"
#include "text/output/output_parser.h"
#include "text/output/output_syntax.h"

namespace kbit::grammar {

inline constexpr std::string_view kSimpleSchema = R"({"type": "object", "required": ["a"],
    "properties": {"a": {"type": "string"}, "n": {"type": "integer"}}})";

inline const text::Tokenizer& marker_tokenizer(bool are_special) {
  static const std::array kBoth{text::family_tokenizer_file(false).build(),
                                text::family_tokenizer_file(true).build()};
  return *kBoth[are_special ? 1 : 0];
}

/// A request with the tools f, which has a schema, and fg, which takes no arguments.
struct ToolRequest {
  ToolRequest(const text::OutputSyntax& syntax, bool are_special,
              std::string_view parameters = kSimpleSchema)
      : tokenizer(marker_tokenizer(are_special)), schema(parse_json(parameters, "the schema")) {
    static const Json kNoArguments{{"properties", Json::object()}};
    rules = {.format = {.tools = {"f", "fg"}, .syntax = syntax.tools},
             .arguments = {&schema, &kNoArguments}};
    if (syntax.reasoning != nullptr)
      rules.format.expect_reasoning(*syntax.reasoning, {}, tokenizer);
    ToolTypeFinder finder;
    finder.add("f", schema);
    rules.format.tool_types = std::make_shared<const text::ToolTypes>(finder.take());
  }

  Grammar compile() {
    rules.format.calls_may_follow_text = !rules.content;
    rules.format.find_special_markers(tokenizer);
    return answer_grammar(rules, tokenizer, {});
  }

  std::string marked(std::string_view output) const {
    std::string bytes;
    for (const TokenId id : tokenizer.encode(output, false))
      bytes += spelling_in_grammar(tokenizer, id);
    return bytes;
  }

  bool accepts(std::string_view output) {
    const Grammar grammar = compile();
    return Matcher(grammar).would_end_with(marked(output));
  }

  /// Parses marked text in chunks of `step` bytes, and joins the pieces of one kind.
  std::vector<text::OutputPiece> pieces(std::string_view bytes, size_t step) const {
    text::OutputParser parser(rules.format);
    std::vector<text::OutputPiece> all;
    for (size_t at = 0; at < bytes.size(); at += step) {
      for (text::OutputPiece& piece :
           parser.push(bytes.substr(at, step), at + step >= bytes.size())) {
        if (all.empty() || all.back().kind != piece.kind) all.push_back({piece.kind});
        all.back().text += piece.text;
      }
    }
    return all;
  }

  /// Returns "(reasoning)content|name{arguments}", and checks that chunking does not change it.
  std::string parse(std::string_view output) {
    rules.format.find_special_markers(tokenizer);
    const std::string bytes = marked(output);
    std::set<std::string> results;
    for (const size_t step :
         {size_t{1}, size_t{2}, size_t{3}, size_t{7}, size_t{20}, bytes.size()}) {
      std::string all;
      for (const auto& [kind, piece] : pieces(bytes, step)) {
        if (kind == text::OutputPiece::Kind::call) all += '|';
        all += kind == text::OutputPiece::Kind::reasoning ? "(" + piece + ")" : piece;
      }
      results.insert(all);
    }
    return fmt::format("{}", fmt::join(results, " OR "));
  }

  const text::Tokenizer& tokenizer;
  Json schema;
  AnswerRules rules;
};

inline text::OutputSyntax syntax_named(std::string_view tools, std::string_view reasoning = "") {
  return {text::find_reasoning_syntax(reasoning), text::find_tool_syntax(tools)};
}

}  // namespace kbit::grammar
