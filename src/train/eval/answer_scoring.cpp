#include "train/eval/answer_scoring.h"

#include <sstream>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_numbers.h"
#include "base/strings.h"
#include "text/output/output_parser.h"

namespace kbit::train {
namespace {

/// Returns the name and arguments of each JSON call. nlohmann::json ignores the order of keys.
std::vector<nlohmann::json> json_calls_in(std::string_view text) {
  std::vector<nlohmann::json> calls;
  std::istringstream stream{std::string(text)};
  for (size_t at = 0; (at = text.find('{', at)) != std::string_view::npos; ++at) {
    nlohmann::json value;
    try {
      stream.clear();
      stream.seekg(static_cast<std::streamoff>(at)) >> value;
    } catch (const nlohmann::json::exception&) {
      continue;
    }
    const char* key = value.contains("arguments") ? "arguments" : "parameters";
    if (!value.contains("name") || !value.contains(key)) continue;
    const auto end = static_cast<size_t>(stream.tellg());
    try {
      // Long ids may differ in digits that a double lacks.
      value = comparable(parse_json_as_spelled(text.substr(at, end - at), "a call"));
    } catch (const Error&) {
      continue;
    }
    calls.push_back(nlohmann::json::array({value["name"], value[key]}));
    at = end - 1;
  }
  return calls;
}

std::vector<nlohmann::json> tool_calls_in(std::string_view answer, const text::ToolSyntax* syntax) {
  // An answer's JSON calls count even if they stray from the syntax's exact spelling.
  std::vector<nlohmann::json> calls = json_calls_in(answer);
  if (syntax == nullptr) return calls;
  std::vector<nlohmann::json> parsed;
  try {
    for (const auto& [name, arguments] : text::find_tool_calls(*syntax, answer)) {
      const nlohmann::json values = comparable(parse_json_as_spelled(arguments, "a call"));
      parsed.push_back(nlohmann::json::array({name, values}));
    }
  } catch (const Error&) {
    // Arguments that are nested too deeply make no call.
  }
  return parsed.size() >= calls.size() ? parsed : calls;
}

}  // namespace

void score_answer(std::string_view answer, std::string_view reference,
                  const text::ToolSyntax* syntax, AnswerScore& score) {
  ++score.answers;
  score.exact_matches += trim(answer) == trim(reference) ? 1 : 0;
  const std::vector<nlohmann::json> expected = tool_calls_in(reference, syntax);
  const std::vector<nlohmann::json> made = tool_calls_in(answer, syntax);
  if (expected.empty()) {
    score.needless_calls += made.empty() ? 0 : 1;
    return;
  }
  ++score.calls_expected;
  score.calls_made += made.empty() ? 0 : 1;
  score.calls_right += made == expected ? 1 : 0;
}

}  // namespace kbit::train
