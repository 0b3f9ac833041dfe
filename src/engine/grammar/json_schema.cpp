#include "engine/grammar/json_schema.h"

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "base/random.h"
#include "engine/grammar/matcher.h"
#include "engine/grammar/schema/compiler.h"
#include "engine/grammar/schema/schema.h"

namespace kbit::grammar {
namespace {

Rule compile_schema(Notation& notation, const Json& document, unsigned types) {
  const Schema schema(document, notation.budget());
  const Subschema typed{.types = types};
  SchemaCompiler compiler(notation);
  const Rule rule = compiler.rule_for({{&schema.root(), &typed}}, notation.outer_place());
  compiler.finish();
  return rule;
}

/// Walks at random, mostly toward the end, and says whether that leads to a match of `rule`.
bool finds_match(const Grammar& grammar, Rule rule, Random& random, std::int64_t& work_left) {
  constexpr int kMaxBytes = 20'000;
  constexpr int kWorkPerByte = 256;
  Matcher matcher(grammar, rule);
  const auto takes = [&](const char& byte) { return matcher.advance({&byte, 1}); };
  const auto takes_any = [&] {
    if (random.below(4) != 0 && std::ranges::any_of(std::string_view("\"]},"), takes)) return true;
    const std::int64_t first = random.below(128);
    for (int i = 0; i < 256; ++i) {
      if (takes(static_cast<char>(first + i))) return true;
    }
    return false;
  };
  for (int bytes = 0; !matcher.may_end(); ++bytes) {
    const std::int64_t before = matcher.work();
    if (bytes == kMaxBytes || work_left < 0 || !takes_any()) return false;
    work_left -= kWorkPerByte + matcher.work() - before;
  }
  return true;
}

}  // namespace

Rule add_schema(Grammar& grammar, const Json& schema) {
  Notation json(grammar);
  return compile_schema(json, schema, json_types::kAll);
}

Rule add_arguments(Notation& notation, const Json& schema) {
  return compile_schema(notation, schema, json_types::kObject);
}

void finish_grammar(Grammar& grammar) {
  constexpr int kAttempts = 3;
  grammar.prune();
  Random random(0);
  std::int64_t work_left = 100'000'000;
  for (const Rule probe : grammar.probes()) {
    bool is_sound = grammar.edges(probe.start).empty();
    for (int attempt = 0; attempt < kAttempts && !is_sound; ++attempt)
      is_sound = finds_match(grammar, probe, random, work_left);
    if (is_sound) continue;
    throw error(
        "kbit finds too few different values for 'minItems' beside 'uniqueItems', or too few names "
        "for 'minProperties'")
        .cure("lower that minimum");
  }
}

Grammar schema_grammar(const Json& schema, Reservation memory) {
  Grammar grammar(std::move(memory));
  const Rule value = add_schema(grammar, schema);
  grammar.call(Grammar::root().start, Grammar::root().end(), value);
  finish_grammar(grammar);
  return grammar;
}

}  // namespace kbit::grammar
