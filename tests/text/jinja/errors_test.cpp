// Templates that are wrong, unsupported or too greedy.
#include "kbit/runtime.h"
#include "text/jinja/cases.h"

namespace kbit::jinja {
namespace {

void expect_errors(std::initializer_list<test::Case> cases, const Limits& limits = {}) {
  for (const test::Case& one : cases) {
    SCOPED_TRACE(one.source.substr(0, 200));
    EXPECT_THAT(test::error_of([&] { test::render(one.source, limits); }),
                testing::HasSubstr(std::string(one.expected)));
  }
}

std::string times(int count, std::string_view text) {
  std::string result;
  for (int i = 0; i < count; ++i) result += text;
  return result;
}

/// Sets `s.x` to `first`, and then `count` times to `next`.
std::string iterated(std::string_view first, int count, std::string_view next) {
  return fmt::format(
      "{{% set s = namespace(x={}) %}}{{% for i in range({}) %}}{{% set s.x = {} %}}{{% endfor %}}",
      first, count, next);
}

TEST(JinjaErrors, GiveTheLine) {
  expect_errors({
      {"a\n{{ 1 $ }}", "line 2 of the template: unexpected character '$'"},
      {"{# a\nb #}\r\n{{ 1 + }}", "line 3 of the template: expected an expression, but found '}}'"},
      {"\n{% if 1 %}\n\na", "line 4 of the template: expected 'endif' for the block at line 2"},
      {"{{ 'a\nb' }}\n{{ [1,\n1 / 0,\n2] }}", "line 4 of the template: division by zero"},
      {"{% macro f() %}\n{{ x.y }}\n{% endmacro %}\n{{ f() }}", "line 2 of the template: 'x' is"},
      {"{% macro f() %}\n{{ 1 }}\n{% endmacro %}\n{{ f() + 1 }}", "line 4 of the template: '+'"},
      {"\n\n{{ raise_exception('Roles must alternate: ' ~ n) }}",
       "line 3 of the template: Roles must alternate: 7"},
      {"{{ raise_exception('No.') }}", R"(line 1 of the template: "No.")"},
  });
}

TEST(JinjaErrors, Syntax) {
  expect_errors({
      {"{{ 1", "expected the end of the tag, but the template ends"},
      {"{{ 'a }}", "a string is never closed"},
      {"{# a", "a comment is never closed"},
      {"{% raw %}a", "a raw block is never closed"},
      {"{{ (1] }}", "expected ')', but found ']'"},
      {"{{ 0x }}", "expected a number"},
      {"{{ '\\ud800' }}", "is no character"},
      {"{% for x in y %}{% endif %}", "'endif' does not belong"},
      {"{% break %}", "'break' is outside of a loop"},
      {"{% for x in y %}{% macro f() %}{% continue %}", "'continue' is outside of a loop"},
      {"{% set true = 1 %}", "a constant cannot be assigned to"},
      {"{% macro f(a=1, b) %}", "'b' needs a default"},
      {"{{ f(a=1, 2) }}", "without a name follows"},
      {"a\xff", "UTF-8"},
  });
}

TEST(JinjaErrors, Rendering) {
  expect_errors({
      {"{{ user.age + 1 }}", "the dict has no attribute 'age'"},
      {"{{ numbers[9].x }}", "the list has no item 9"},
      {"{{ 'a' + nothing }}", "'+' cannot be applied to str and NoneType"},
      {"{{ 1 < 'a' }}", "no order between int and str"},
      {"{{ 1 in 'a' }}", "expected a string, but got int"},
      {"{{ {[]: 1} }}", "a list cannot be a key"},
      {"{{ word[::0] }}", "step of a slice is zero"},
      {"{{ n() }}", "expected something to call, but got int"},
      {"{% for x in nothing %}{% endfor %}", "to iterate over, but got NoneType"},
      {"{% set a, b = numbers %}", "3 values cannot be unpacked into 2 names"},
      {"{% set user.name = 1 %}", "expected a namespace"},
      {"{{ namespace(_a=1) }}", "starts with an underscore"},
      {"{{ numbers | select | length }}", "with a length, but got generator"},
      {"{{ missing | tojson }}", "'missing' is undefined"},
      {"{{ word | replace('a') }}", "is missing the argument 'new'"},
      {"{{ word | upper(1) }}", "upper() got 1 arguments"},
      {"{{ word | trim(char='a') }}", "unknown or repeated argument among 'char'"},
      {"{{ word.split('') }}", "the separator is empty"},
      {"{{ '%s %s' % 1 }}", "needs more than 1 values"},
      {"{{ '{'.format() }}", "has no partner"},
      {"{% macro f(a) %}{% endmacro %}{{ f(1, 2) }}", "takes at most 1 arguments, but got 2"},
      {"{% macro f(a) %}{% endmacro %}{{ f(1, a=2) }}", "no use for the argument 'a'"},
      {"{% for x in [1] %}{{ loop([]) }}{% endfor %}", "mark it as 'recursive'"},
      {"{{ numbers.append(1) }}", "the method 'append' is not allowed"},
      {"{{ user.update({}) }}", "the method 'update' is not allowed"},
  });
}

TEST(JinjaErrors, NameWhatIsUnsupported) {
  expect_errors({
      {"{% include 'a' %}", "the tag 'include' is not supported"},
      {"{% do 1 %}", "there is no tag 'do'"},
      {"{% for x in [] %}{{ x | wordwrap }}{% endfor %}", "the filter 'wordwrap' is not supported"},
      {"{% if 1 %}{{ 1 is prime }}{% endif %}", "the test 'prime' is not supported"},
      {"{{ numbers | map('urlize') | list }}", "the filter 'urlize' is not supported"},
      {"{{ word.encode() }}", "the str has no attribute 'encode'"},
      {"{{ lipsum() }}", "'lipsum' is undefined"},
      {"{{ 2 ** 200 }}", "more than 128 bits"},
  });
}

TEST(JinjaErrors, Variables) {
  const Template empty("");
  EXPECT_THAT(test::error_of([&] { empty.render(Json::array(), nullptr); }),
              testing::HasSubstr("JSON array, where an object is expected"));
  const Json broken = {{"text", "a\xc3"}};
  EXPECT_THAT(test::error_of([&] { empty.render(nullptr, broken); }), testing::HasSubstr("UTF-8"));
}

TEST(JinjaLimits, Source) {
  expect_errors({
      {std::string(1'000'001, 'a'), "the limit is 1000000"},
      {"{{ " + times(300, "a") + " }}", "longer than 256 bytes"},
      {"{{ " + times(5000, "("), "nested more than 100 levels"},
      {"{{ " + times(5000, "-"), "nested more than 100 levels"},
      {"{{ " + times(5000, "not "), "nested more than 100 levels"},
      {"{% set " + times(5000, "("), "nested more than 100 levels"},
      {times(5000, "{% if 1 %}"), "nested more than 100 levels"},
      {"{{ 1" + times(5000, "+1") + " }}", "more than 400 operations deep"},
  });
}

TEST(JinjaLimits, Recursion) {
  expect_errors({
      {"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "more than 1000 levels"},
      {"{% for x in [1] recursive %}{{ loop([1]) }}{% endfor %}", "more than 1000 levels"},
      {"{% set s = namespace() %}{% set s.x = s %}{{ s }}", "more than 1000 levels"},
      {iterated("[1]", 2000, "s.x | select") + "{{ s.x | list }}", "more than 1000 levels"},
      {iterated("[]", 2000, "[s.x]"), "nested more than 256 levels"},
      {"{% set s = namespace() %}{% for x in [1, 2] if x == 1 or s.loop.last %}"
       "{% set s.loop = loop %}{% endfor %}",
       "depends on itself"},
  });
  test::expect_output({
      {"{% macro f(k) %}{{ f(k - 1) if k else 'end' }}{% endmacro %}{{ f(200) }}", "end"},
      {iterated("0", 20'000, "namespace(next=s.x)") + "freed", "freed"},
  });
}

TEST(JinjaLimits, Steps) {
  expect_errors(
      {
          {"{% set r = range(999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
           "more than 50000 steps"},
          {iterated("[]", 60, "[s.x, s.x]") + "{{ s.x }}", "more than 50000 steps"},
          {"{{ ('a' * 4000 + 'b') in 'a' * 8000 }}", "more than 50000 steps"},
      },
      {.steps = 50'000});
}

TEST(JinjaLimits, Sizes) {
  expect_errors({
      {"{{ range(100001) }}", "more than 100000 items"},
      {"{{ 'a' * 10 ** 30 }}", "grows beyond"},
      {"{{ 'a'.center(10 ** 12) }}", "grows beyond"},
      {"{{ '%999999999999d' % 1 }}", "grows beyond"},
  });
  const Limits small{.string_bytes = 10'000, .memory_bytes = 1'000'000};
  expect_errors(
      {
          {iterated("'a'", 60, "s.x + s.x"), "grows beyond"},
          {"{% for i in range(2000) %}abcdef{% endfor %}", "grows beyond"},
          {"{{ [1] * 10 ** 30 }}", "of memory"},
          {iterated("[]", 200, "s.x + [i ~ 'a' * 9000]"), "of memory"},
      },
      small);
  // What is no longer in use does not count.
  EXPECT_EQ(test::render(iterated("''", 200, "i ~ 'a' * 9000") + "{{ s.x[:4] }}", small).text,
            "199a");
}

TEST(JinjaLimits, Interrupt) {
  const Template loop("{% for i in range(3) %}{{ i }}{% endfor %}");
  request_interrupt();
  EXPECT_THROW(loop.render(nullptr, nullptr), Interrupted);
  clear_interrupt();
  EXPECT_EQ(loop.render(nullptr, nullptr).text, "012");
}

}  // namespace
}  // namespace kbit::jinja
