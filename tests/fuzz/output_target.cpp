#include "fuzz/output_target.h"

#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/random.h"
#include "base/utf8.h"
#include "engine/grammar/answer.h"
#include "engine/grammar/matcher.h"
#include "formats/repository.h"
#include "runtime/callable_tools.h"
#include "text/output/output_parser.h"
#include "text/output/output_syntax.h"

namespace kbit::fuzz {
namespace {

using PieceKind = text::OutputPiece::Kind;
using Pieces = std::vector<std::pair<PieceKind, std::string>>;

/// An answer that may call f, which needs the argument a, or fg, which takes any.
struct ExpectedOutput {
  text::OutputFormat format;
  grammar::Grammar language;
};

ExpectedOutput expect_output(const text::ToolSyntax& syntax, size_t setting) {
  static const auto kWords =
      text::Tokenizer::load(Repository::open(fs::path(KBIT_TESTS) / "stored/v1/nf4"), {});
  static const Json kSchema = Json::parse(R"({"type": "object", "required": ["a"],
      "properties": {"a": {"type": "string"}, "n": {"type": "integer"}}})");
  const auto reasonings = text::reasoning_syntaxes();
  text::OutputFormat format{.reasoning = static_cast<text::Reasoning>(setting / 2 % 3),
                            .reasoning_syntax = reasonings[setting / 6]};
  if (format.has_channels()) format.reasoning = text::Reasoning::possible;
  expect_calls(std::vector<CallableTool>{{"f", &kSchema, true}, {"fg", nullptr, false}}, syntax,
               format);
  if (setting % 2 == 1) {
    format.special_markers = {format.reasoning_syntax->closer};
    if (!syntax.opener.empty()) format.special_markers.push_back(syntax.opener);
  }
  return {format, grammar::answer_grammar({.format = format, .arguments = {&kSchema, nullptr}},
                                          *kWords, {})};
}

/// Joins the pieces of one kind that follow each other.
Pieces parse_in_chunks(const text::OutputFormat& format, std::string_view bytes,
                       const std::function<size_t()>& next_size) {
  text::OutputParser parser(format);
  Pieces all;
  for (bool is_last = false; !is_last;) {
    const std::string_view chunk = bytes.substr(0, next_size());
    is_last = bytes.empty();
    bytes.remove_prefix(chunk.size());
    for (const auto& [kind, piece] : parser.push(chunk, is_last)) {
      if (all.empty() || all.back().first != kind || kind == PieceKind::call)
        all.emplace_back(kind, "");
      all.back().second += piece;
    }
  }
  return all;
}

void check_calls(const Pieces& pieces) {
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (pieces[i].first != PieceKind::call) continue;
    KBIT_CHECK(i + 1 < pieces.size() && pieces[i + 1].first == PieceKind::arguments);
    const std::string& arguments = pieces[i + 1].second;
    // Exponents beyond a double's are JSON too, but its reader refuses them.
    if (!Json::accept(arguments) && arguments.find_first_of("eE") < arguments.size()) continue;
    KBIT_CHECK(Json::accept(arguments));
    KBIT_CHECK(pieces[i].second != "f" || Json::parse(arguments)["a"].is_string());
  }
}

}  // namespace

void model_output(std::string_view place, std::string_view content) {
  static std::map<std::pair<const text::ToolSyntax*, size_t>, ExpectedOutput> known;
  utf8::require_valid(content, "the output");
  const size_t setting = place.size() % (6 * text::reasoning_syntaxes().size());
  std::vector syntaxes(text::tool_syntaxes().begin(), text::tool_syntaxes().end());
  syntaxes.push_back(&text::kFallbackCalls);
  Random random(content.size());
  for (const text::ToolSyntax* syntax : syntaxes) {
    auto entry = known.find({syntax, setting});
    if (entry == known.end())
      entry = known.emplace(std::pair(syntax, setting), expect_output(*syntax, setting)).first;
    const text::OutputFormat& format = entry->second.format;
    const std::string bytes = format.spelled(content);
    const Pieces whole = parse_in_chunks(format, bytes, [&] { return bytes.size(); });
    KBIT_CHECK(parse_in_chunks(format, bytes, [] { return size_t{1}; }) == whole);
    KBIT_CHECK(parse_in_chunks(format, bytes, [&] { return random.below(24); }) == whole);
    if (grammar::Matcher(entry->second.language).would_end_with(bytes)) check_calls(whole);
  }
}

}  // namespace kbit::fuzz
