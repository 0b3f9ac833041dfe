// The language. Every expected text is what Jinja2 3.1.6 gives, set up as transformers does.
#include "text/jinja/cases.h"

namespace kbit::jinja {
namespace {

TEST(JinjaLanguage, Whitespace) {
  test::expect_output({
      {"a\n", "a"},
      {"a\n\n", "a\n"},
      {"a\r\nb\rc", "a\nb\nc"},
      {"  {% if 1 %}\n  a\n  {% endif %}\nb", "  a\nb"},
      {"a  {% if 1 %} b{% endif %}", "a   b"},
      {"  {{ 1 }}\n  {{ 2 }}\n!", "  1\n  2\n!"},
      {"a \n {%- if 1 -%} \n b {{- 1 -}} \n c{% endif %}", "ab1c"},
      {"  {%+ if 1 +%}\na{% endif %}", "  \na"},
      {"a\n  {# note #}\nb {#- x -#} c {#+ y +#}\nd", "a\nbc \nd"},
      {"{% if 1 %}\n\t{% if 1 %}a{% endif %} {% endif %}", "a "},
      {"{{ 1 }} {% if 1 %}a{% endif %}", "1 a"},
      {"a\u3000{{- 1 -}}\u00a0b", "a1b"},
      {"{% raw %}\n{{ a }}{% if %}\n  {% endraw %}\nb", "\n{{ a }}{% if %}\nb"},
      {"a {%- raw -%} b {%- endraw -%} c", "abc"},
      {"{ a } {{ '}}' }} {{ {'a': {'b': 1}} }} %}", "{ a } }} {'a': {'b': 1}} %}"},
      {"{{-1}}{{ 3-1-}} a", "12a"},
  });
}

TEST(JinjaLanguage, Literals) {
  test::expect_output({
      {"{{ 1_000 }} {{ 0x1F }} {{ 0b11 }} {{ 0o17 }} {{ 1.5e3 }} {{ big }}",
       "1000 31 3 15 1500.0 18446744073709551615"},
      {"{{ true }} {{ False }} {{ none }} [{{ missing }}]", "True False None []"},
      {R"({{ 'a' "b" 'c\n\t\'\x41\u00e9\U0001F600\101\q' }})", "abc\n\t'Aé😀A\\q"},
      {"{{ [1, 'a', none, [true], (), (1,), (1, 2), {'k': 1.0},] }} {{ 1, 2 }}",
       "[1, 'a', None, [True], (), (1,), (1, 2), {'k': 1.0}] (1, 2)"},
      {R"({{ ["it's", 'say "x"', 'a\'"', '\\\n\x00\x7f\xa0é\u200b'] }})",
       R"(["it's", 'say "x"', 'a\'"', '\\\n\x00\x7f\xa0é\u200b'])"},
      {"{{ 1e16 }} {{ 1e15 }} {{ 0.0001 }} {{ 0.00001 }} {{ 0.1 + 0.2 }} {{ -0.0 }}",
       "1e+16 1000000000000000.0 0.0001 1e-05 0.30000000000000004 -0.0"},
      {"{{ {1: 'a', 1.0: 'b', true: 'c', (1, 2): 'd'} }} {{ [missing] }}",
       "{1: 'c', (1, 2): 'd'} [Undefined]"},
  });
}

TEST(JinjaLanguage, Operators) {
  test::expect_output({
      {"{{ 1 + 2 * 3 - 4 }} {{ 7 / 2 }} {{ 4 / 2 }} {{ true + true }} {{ +true }}",
       "3 3.5 2.0 2 1"},
      {"{{ -n // 2 }} {{ -n % 3 }} {{ n % -3 }} {{ -7.5 // 2 }} {{ -7.5 % 2 }}",
       "-4 2 -2 -4.0 0.5"},
      {"{{ 2 ** 3 ** 2 }} {{ 2 ** -1 }} {{ 2 ** 100 }} {{ 4 ** 0.5 }}",
       "64 0.5 1267650600228229401496703205376 2.0"},
      {"{{ 'ab' * 2 }} {{ 2 * [0] }} {{ [1] + [2] }} {{ (1,) + (2,) }} [{{ 'a' * -1 }}]",
       "abab [0, 0] [1, 2] (1, 2) []"},
      {"{{ 1 ~ 2 * 3 ~ none ~ missing ~ [1] }} {{ 'a' + ' b ' | trim + 'c' }} {{ -n | abs }}",
       "16None[1] abc 7"},
      {"{{ 1 < 2 < 3 }} {{ 1 < 2 > 3 }} {{ 1 == 1.0 }} {{ '1' == 1 }} {{ [1] == (1,) }}",
       "True False True False False"},
      {"{{ 'Z' < 'a' }} {{ [1, 2] < [1, 3] }} {{ [1] >= [1, 0] }} {{ big == big + 0.0 }}",
       "True True False False"},
      {"{{ {'a': 1, 'b': 2} == {'b': 2, 'a': 1} }} {{ {'a': 1} != {'a': 2} }}", "True True"},
      {"{{ '世' in word }} {{ 2 in numbers }} {{ 'name' not in user }} {{ not 1 in [2] }}",
       "True True False True"},
      {"{{ 0 or 'a' }} {{ 'a' and [] }} {{ 1 or missing.x }} {{ not '' }} {{ 1 or 0 and 0 }}",
       "a [] 1 True 1"},
      {"{{ 'a' if 0 else 'b' if 0 else 'c' }} [{{ 'a' if 0 }}]", "c []"},
  });
}

TEST(JinjaLanguage, Access) {
  test::expect_output({
      {"{{ user.name }} {{ user['name'] }} {{ turns.2.tags.0 }} {{ numbers[-1] }} {{ user._id }}",
       "Ada Ada x 2 9"},
      {"{{ user['items'] }} {{ user.items is callable }} {{ user['keys']() }}",
       "2 True dict_keys(['name', 'items', '_id'])"},
      {"{{ word[1] }} {{ word[-2:] }} {{ word[::-1] }} {{ word[1:8:3] }} {{ word | length }}",
       "é 世界 界世 olléh éo界 8"},
      {"{{ numbers[1:] }} {{ numbers[:-1] }} {{ numbers[::-2] }} {{ numbers[5:] }} {{ (1, 2)[:1] "
       "}}",
       "[1, 2] [3, 1] [2, 3] [] (1,)"},
      {"[{{ numbers[3] }}{{ user.age }}{{ nothing.x }}{{ numbers['a'] }}{{ user[[]] }}]", "[]"},
      {"{{ missing | length }} {{ missing | list }} {{ 1 in missing }} {{ missing == absent }}",
       "0 [] False True"},
      {"{{ ''.__class__ is defined }} {{ numbers.append is defined }}", "False False"},
  });
}

TEST(JinjaLanguage, Loops) {
  test::expect_output({
      {"{% for x in 'ab' %}{{ loop.index }}{{ loop.index0 }}{{ loop.revindex }}{{ loop.revindex0 "
       "}}{{ loop.first }}{{ loop.last }}{{ loop.length }} {% endfor %}",
       "1021TrueFalse2 2110FalseTrue2 "},
      {"{% for x in numbers %}{{ loop.previtem }}<{{ x }}>{{ loop.nextitem }} {% endfor %}",
       "<3>1 3<1>2 1<2> "},
      {"{% for x in [1, 1, 2] %}{{ loop.cycle('a', 'b') }}{{ loop.changed(x) }} {% endfor %}",
       "aTrue bFalse aTrue "},
      {"{% for k in user %}{{ k }} {% endfor %}{% for k, v in user.items() %}{{ v }}{% endfor %}",
       "name items _id Ada29"},
      {"{% for a, (b, c) in [(1, 'xy')] %}{{ c }}{{ b }}{{ a }}{% endfor %}", "yx1"},
      {"{% for x in numbers if x > 1 %}{{ x }}/{{ loop.length }} {% endfor %}", "3/2 2/2 "},
      {"{% for x in missing %}a{% else %}b{% endfor %}{% for x in 1, 2 %}a{% else %}b{% endfor %}",
       "baa"},
      {"{% for x in range(9) %}{% if x == 1 %}{% continue %}{% elif x == 4 %}{% break %}{% else "
       "%}{{ x }}{% endif %}.{% endfor %}",
       "0.2.3."},
      {"{% for x in [1] %}{% break %}{% else %}never finished{% endfor %}", "never finished"},
      {"{% for x in 'ab' %}{% for y in 'cd' %}{{ x }}{{ y }}{% break %}{% endfor %}{{ loop.index "
       "}}{% endfor %}",
       "ac1bc2"},
      {"{% set s = namespace(go=true) %}{% for x in numbers if s.go %}{{ x }}{% set s.go = x > 1 "
       "%}{% endfor %}",
       "31"},
      {"{% for x in tree recursive %}{{ x.id }}@{{ loop.depth }}[{{ loop(x.kids) }}]{% endfor %}",
       "1@1[2@2[3@3[]]]4@1[]"},
  });
}

TEST(JinjaLanguage, Scopes) {
  test::expect_output({
      {"{% if 1 %}{% set a = 1 %}{% endif %}{{ a }}", "1"},
      {"{% set a = 0 %}{% for x in numbers %}{% set a = a + x %}{{ a }}{% endfor %}{{ a }}[{{ x "
       "}}]",
       "3120[]"},
      {"{% set s = namespace({'a': 0}, b=1) %}{% for x in numbers %}{% set s.a = s.a + x %}{% "
       "endfor %}{{ s }}",
       "<Namespace {'a': 6, 'b': 1}>"},
      {"{% set a, b = 1, 2 %}{% set a, b = b, a %}{{ a }}{{ b }}", "21"},
      {"{% set a | upper | trim %} x{{ n }}{% set b = 1 %} {% endset %}[{{ a }}{{ b }}]", "[X7]"},
      {"{% with n = 1, m = n %}{{ n }}{{ m }}{% set k = 2 %}{% endwith %}{{ n }}[{{ k }}]",
       "177[]"},
      {"{% filter replace('a', 'b') | upper %}a{{ n }}{% endfilter %}", "B7"},
      {"{% for x in [1] %}[{{ n }}]{% endfor %}{% set n = 1 %}{{ n }}", "[]1"},
      {"{% for x in [1] %}[{{ n }}]{% endfor %}{% set n = n + 1 %}{{ n }}", "[7]8"},
      {"{% for x in [1] %}[{{ n }}]{% endfor %}{% if 1 %}{% set n = 1 %}{% endif %}{{ n }}",
       "[7]1"},
      {"{% generation %}{% set n = 1 %}{{ n }}{% endgeneration %}{{ n }}", "17"},
      {"{% if 0 %}{{ 1 | unheard_of }}{% endif %}{{ (1 is unheard_of) if 0 else 2 }}", "2"},
  });
}

TEST(JinjaLanguage, Macros) {
  test::expect_output({
      {"{% macro f(a, b=a + 1, c=none) %}{{ a }}{{ b }}{{ c }} {% endmacro %}{{ f(1) }}{{ f(c=3, "
       "a=0) }}",
       "12None 013 "},
      {"{% macro f(a) %}{{ a is defined }}{% endmacro %}{{ f() | lower }} {{ f.name }} {{ "
       "f.arguments }}",
       "false f ('a',)"},
      {"{% macro f(a) %}{{ varargs }}{{ kwargs }}{% endmacro %}{{ f(1, *[2, 3], k=4, **{'m': 5}) "
       "}}",
       "(2, 3){'k': 4, 'm': 5}"},
      {"{% macro f(k) %}{{ k }}{{ f(k - 1) if k }}{% endmacro %}{{ f(3) }}", "3210"},
      {"{% macro f() %}{{ a }}[{{ x }}]{% set a = 9 %}{% endmacro %}{% set a = 1 %}{% for x in [2] "
       "%}{{ f() }}{% endfor %}{{ a }}",
       "1[]1"},
      {"{% macro f(t) %}<{{ t }}>{{ caller(1) }}{% endmacro %}{% call(a, b=2) f('p') %}{{ a }}{{ b "
       "}}{{ n }}{% endcall %}",
       "<p>127"},
      {"{% macro f() %}{{ caller is defined }}{% endmacro %}{{ f() }}", "False"},
  });
}

}  // namespace
}  // namespace kbit::jinja
