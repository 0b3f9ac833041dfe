// Renders small templates against one set of variables.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include <nlohmann/json.hpp>

#include "support/support.h"
#include "text/jinja/template.h"

namespace kbit::test {

struct Case {
  std::string source;
  std::string_view expected;
};

/// `own` is trusted, and all other variables are not.
inline jinja::Rendered render(std::string_view source, const jinja::Limits& limits = {}) {
  static const Json kTrusted = Json::parse(R"({"own": "<s>"})");
  static const Json kUntrusted = Json::parse(R"({
    "word": "héllo 世界", "n": 7, "nothing": null, "numbers": [3, 1, 2],
    "user": {"name": "Ada", "items": 2, "_id": 9}, "big": 18446744073709551615,
    "turns": [{"role": "user", "text": "Hi", "size": 2}, {"role": "bot", "text": "yo", "size": 5},
              {"role": "User", "text": "bye", "size": 3, "tags": ["x"]}],
    "tree": [{"id": 1, "kids": [{"id": 2, "kids": [{"id": 3}]}]}, {"id": 4}],
    "quoted": "a\"\n<", "pattern": "<{}>"
  })");
  return jinja::Template(source).render(kTrusted, kUntrusted, limits);
}

inline void expect_output(std::initializer_list<Case> cases) {
  for (const Case& one : cases) {
    EXPECT_NO_THROW(EXPECT_EQ(render(one.source).text, one.expected) << one.source) << one.source;
  }
}

}  // namespace kbit::test
