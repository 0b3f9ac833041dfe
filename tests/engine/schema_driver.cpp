// Compiles schemas and walks their grammars at random, for tests/parity/test_schema_grammar.py.
// Each line of input has a `schema`, a number of `walks`, and `texts` to match. Each line of output
// has an `error`, or else the finished `answers` and for each text whether it `matches`.
#include <algorithm>
#include <iostream>
#include <optional>
#include <string>
#include <string_view>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_numbers.h"
#include "base/random.h"
#include "engine/grammar/json_schema.h"
#include "engine/grammar/matcher.h"

namespace kbit::grammar {
namespace {

/// The longer the text gets, the more it favours the bytes that end a string, an array or an
/// object.
std::optional<std::string> random_answer(const Grammar& grammar, Random& random) {
  constexpr std::string_view kCommon = R"("""{{[[,,--..0011223456789aabcefnt:/@_ )";
  constexpr size_t kMaxBytes = 3000;
  const std::int64_t patience = 4 << random.below(8);
  Matcher matcher(grammar);
  std::string text;
  const auto takes = [&](const char& byte) {
    if (!matcher.advance({&byte, 1})) return false;
    text += byte;
    return true;
  };
  while (!matcher.may_end() || (!matcher.must_end() && random.below(4) != 0)) {
    if (text.size() > kMaxBytes) return {};
    const bool is_hurried = random.below(patience + std::ssize(text)) >= patience;
    if (is_hurried && random.below(8) != 0 && std::ranges::any_of(std::string_view("]}\","), takes))
      continue;
    bool is_taken = false;
    for (int tries = 0; tries < 6 && !is_taken; ++tries)
      is_taken = takes(kCommon[random.below(std::ssize(kCommon))]);
    // An odd stride visits every byte.
    const std::uint64_t stride = random.bits() | 1;
    for (std::uint64_t at = random.bits(), tries = 0; !is_taken; ++tries, at += stride) {
      if (tries == 256) throw error("the grammar has a dead end after {}", text);
      is_taken = takes(static_cast<char>(at));
    }
  }
  return text;
}

Json reply_to(const Json& request) {
  std::optional<Grammar> grammar;
  try {
    grammar.emplace(schema_grammar(request["schema"]));
  } catch (const Error& refusal) {
    return {{"error", refusal.what()}};
  }
  if (grammar->edges(Grammar::root().start).empty()) return {{"error", "no value"}};
  Json reply{{"answers", Json::array()}, {"matches", Json::array()}, {"states", grammar->size()}};
  Random random(0);
  for (int walk = 0; walk < request["walks"]; ++walk) {
    if (const auto answer = random_answer(*grammar, random)) reply["answers"].push_back(*answer);
  }
  Matcher matcher(*grammar);
  for (const Json& text : request["texts"])
    reply["matches"].push_back(matcher.would_end_with(text.get<std::string>()));
  return reply;
}

}  // namespace
}  // namespace kbit::grammar

int main() {
  for (std::string line; std::getline(std::cin, line);) {
    const kbit::Json request = kbit::parse_json_as_spelled(line, "the request");
    std::cout << kbit::dump_json(kbit::grammar::reply_to(request)) << '\n' << std::flush;
  }
}
