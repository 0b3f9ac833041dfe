// The built-ins. Every expected text is what Jinja2 3.1.6 gives, set up as transformers does.
#include <fmt/core.h>

#include "text/jinja/cases.h"

namespace kbit::jinja {
namespace {

TEST(JinjaBuiltins, ValueFilters) {
  test::expect_output({
      {"{{ missing | default('a') }} {{ nothing | d('a') }} {{ '' | default('a', true) }}",
       "a None a"},
      {"{{ ' 4_2 ' | int }} {{ '-3.9' | int }} {{ 'x' | int(5) }} {{ '0xff' | int(base=16) }} {{ "
       "nothing | int }}",
       "42 -3 5 255 0"},
      {"{{ '1e3' | float }} {{ 'x' | float }} {{ n | float }} {{ -1.5 | abs }} {{ user | "
       "attr('name') }}",
       "1000.0 0.0 7.0 1.5 "},
      {"{{ 2.5 | round }} {{ 2.675 | round(2) }} {{ 250 | round(-2) }} {{ 2.1 | round(0, 'ceil') "
       "}} {{ 2.19 | round(1, 'floor') }}",
       "2.0 2.67 200 3.0 2.1"},
      {R"({{ {'b': [1, 2.0, none, true], 'a': '<é>"\\\n\x01', 3: ()} | tojson }})",
       R"({"b": [1, 2.0, null, true], "a": "<é>\"\\\n\u0001", "3": []})"},
      {"{{ {'b': [1, {}], 'a': []} | tojson(indent=2, sort_keys=true) }}",
       "{\n  \"a\": [],\n  \"b\": [\n    1,\n    {}\n  ]\n}"},
      {"{{ {'a': ['é😀', big]} | tojson(ensure_ascii=true, separators=(',', ':')) }}",
       R"({"a":["\u00e9\ud83d\ude00",18446744073709551615]})"},
  });
}

TEST(JinjaBuiltins, TextFilters) {
  test::expect_output({
      {"{{ word | upper }} {{ 'straße ﬁn' | upper }} {{ 'ΟΔΟΣ Σ' | lower }} {{ 'éA B' | capitalize "
       "}}",
       "HÉLLO 世界 STRASSE FIN οδος σ Éa b"},
      {"{{ \"it's a-b (cD\" | title }} {{ \"it's a-b (cD\".title() }} {{ 'a b_c, d' | wordcount }}",
       "It's A-B (Cd It'S A-B (Cd 3"},
      {"[{{ '\\u3000 a\\n' | trim }}] [{{ 'xyaxy' | trim('yx') }}] [{{ 'ab' | center(5) }}] {{ "
       "nothing | trim }}",
       "[a] [a] [  ab ] None"},
      {R"({{ 'a\n\nb\n' | indent }}|{{ 'a\n\nb' | indent('>', first=true, blank=true) }})",
       "a\n\n    b\n|>a\n>\n>b"},
      {"{{ 'aaa' | replace('a', 1, 2) }} {{ 'aé' | replace('', '.') }} {{ numbers | string | "
       "length }}",
       "11a .a.é. 9"},
      {"{{ 'one two three' | truncate(9, leeway=0) }} {{ 'one two three' | truncate(9, true, '!', "
       "0) }} {{ 'one two three' | truncate(9) }}",
       "one... one two ! one two three"},
      {"{{ '<a b=\"&\">' | e | e }} {{ '<' | safe | forceescape }} {{ '<' + '<' | safe }} {{ '<' ~ "
       "'<' | safe }}",
       "&lt;a b=&#34;&amp;&#34;&gt; &lt; &lt;< <<"},
      {"{{ 'a/é b' | urlencode }} {{ {'k/': 'a b', 'n': 1} | urlencode }}",
       "a/%C3%A9%20b k%2F=a+b&n=1"},
  });
}

TEST(JinjaBuiltins, SequenceFilters) {
  test::expect_output({
      {"{{ numbers | first }} {{ numbers | last }} {{ word | last }} {{ user | first }} [{{ [] | "
       "first }}]",
       "3 2 界 name []"},
      {"{{ numbers | join('-') }} {{ turns | join(attribute='text') }} {{ 'ab' | list }} {{ user | "
       "items | list }}",
       "3-1-2 Hiyobye ['a', 'b'] [('name', 'Ada'), ('items', 2), ('_id', 9)]"},
      {"{{ numbers | sort }} {{ ['b', 'A', 'a'] | sort(reverse=true) }} {{ ['a', 'B'] | "
       "sort(case_sensitive=true) }}",
       "[1, 2, 3] ['b', 'A', 'a'] ['B', 'a']"},
      {"{{ turns | sort(attribute='role,text') | map(attribute='size') | list }}", "[5, 3, 2]"},
      {"{{ user | dictsort }} {{ {'a': 1, 'b': 2} | dictsort(by='value', reverse=true) }}",
       "[('_id', 9), ('items', 2), ('name', 'Ada')] [('b', 2), ('a', 1)]"},
      {"{{ turns | map(attribute='tags.0', default='-') | join }} {{ ['a'] | map('replace', 'a', "
       "'b') | list }}",
       "--x ['b']"},
      {"{{ numbers | select('odd') | list }} {{ numbers | reject('>', 1) | list }} {{ [0, 1] | "
       "select | list }}",
       "[3, 1] [1] [1]"},
      {"{{ turns | selectattr('role', 'equalto', 'bot') | list }} {{ turns | rejectattr('tags') | "
       "list | count }}",
       "[{'role': 'bot', 'text': 'yo', 'size': 5}] 2"},
      {"{% set g = numbers | select %}{{ g | first }}{{ g | list }}{{ g | list }}{{ 'true' if g }} "
       "{{ nothing | select | list }}",
       "3[1, 2][]true []"},
      {"{{ numbers | min }} {{ ['a', 'B'] | max }} {{ (turns | max(attribute='size')).text }} {{ "
       "turns | sum('size', 1) }}",
       "1 B yo 11"},
      {"{{ ['a', 'A', 1, 1.0] | unique | list }} {{ numbers | reverse | list }} {{ word | reverse "
       "}}",
       "['a', 1] [2, 1, 3] 界世 olléh"},
      {"{{ range(5) | batch(2, 'x') | list }} {{ range(5) | slice(3, 'x') | list }}",
       "[[0, 1], [2, 3], [4, 'x']] [[0, 1], [2, 3], [4, 'x']]"},
      {"{% for g in turns | groupby('role') %}{{ g.grouper }}={{ g.list | length }} {% endfor %}",
       "bot=1 user=2 "},
  });
}

TEST(JinjaBuiltins, TestsOfTypes) {
  const std::initializer_list<test::Case> answers = {
      {"defined", "01111111"},  {"undefined", "10000000"}, {"none", "01000000"},
      {"boolean", "00100000"},  {"true", "00100000"},      {"false", "00000000"},
      {"number", "00111000"},   {"integer", "00010000"},   {"float", "00001000"},
      {"string", "00000100"},   {"mapping", "00000001"},   {"iterable", "10000111"},
      {"sequence", "10000111"}, {"callable", "10000000"},
  };
  for (const auto& [name, expected] : answers) {
    const std::string source = fmt::format(
        "{{% for v in [missing, none, true, 1, 1.0, 'a', [], {{}}] %}}"
        "{{{{ (v is {}) | int }}}}{{% endfor %}}",
        name);
    EXPECT_EQ(test::render(source).text, expected) << name;
  }
}

TEST(JinjaBuiltins, OtherTests) {
  test::expect_output({
      {"{{ n is odd }} {{ n is even }} {{ 9 is divisibleby 3 }} {{ n is not in [7] }} {{ n is "
       "ge(7) }}",
       "True False True False True"},
      {"{{ 'a1' is lower }} {{ '1' is upper }} {{ 0 is sameas false }} {{ 'trim' is filter }} {{ "
       "'trim' is test }}",
       "True False False True False"},
  });
}

TEST(JinjaBuiltins, Methods) {
  test::expect_output({
      {"{{ ' a  b c '.split() }} {{ ' a b c '.split(none, 1) }} {{ ' a b c '.rsplit(maxsplit=1) }}",
       "['a', 'b', 'c'] ['a', 'b c '] [' a b', 'c']"},
      {"{{ 'a,,b'.split(',') }} {{ 'a,,b'.rsplit(',', 1) }} {{ ''.split(',') }} {{ "
       "'a\\r\\nb\\n'.splitlines(true) }}",
       R"(['a', '', 'b'] ['a,', 'b'] [''] ['a\r\n', 'b\n'])"},
      {"[{{ ' a '.strip() }}|{{ ' a '.lstrip() }}|{{ 'aéè'.rstrip('è') }}] {{ "
       "'aba'.removeprefix('a') }} {{ 'aba'.removesuffix('a') }}",
       "[a|a |aé] ba ab"},
      {"{{ word.startswith(('x', 'hé')) }} {{ word.endswith('界') }} {{ word.startswith('l', 2) }}",
       "True True True"},
      {"{{ word.find('世') }} {{ word.rfind('l') }} {{ word.find('l', 4) }} {{ word.index('o') }} "
       "{{ word.count('l') }}",
       "6 3 -1 4 2"},
      {"{{ 'a=b=c'.partition('=') }} {{ 'a=b=c'.rpartition('=') }} {{ 'a'.rpartition('=') }}",
       "('a', '=', 'b=c') ('a=b', '=', 'c') ('', '', 'a')"},
      {"{{ '-'.join('ab') }} {{ 'aaa'.replace('a', 'b', 1) }} {{ 'aB'.swapcase() }} {{ "
       "'ß'.casefold() }}",
       "a-b baa Ab ss"},
      {"{{ 'é'.ljust(3, '.') }} {{ 'é'.rjust(3) }} {{ 'é'.center(4, '*') }} {{ '-5'.zfill(4) }}",
       "é..   é *é** -005"},
      {"{{ '12'.isdigit() }} {{ ''.isdigit() }} {{ 'é世'.isalpha() }} {{ 'a1'.isalnum() }} {{ ' "
       "\\n'.isspace() }} {{ word.isascii() }}",
       "True False True True True False"},
      {"{{ user.get('name') }} {{ user.get('age') }} {{ user.get('age', 1) }} {{ user.values() | "
       "list }}",
       "Ada None 1 ['Ada', 2, 9]"},
      {"{{ numbers.index(2) }} {{ numbers.count(1) }} {{ numbers.copy() }}", "2 1 [3, 1, 2]"},
  });
}

TEST(JinjaBuiltins, Formatting) {
  test::expect_output({
      {"{{ '%s|%r|%5s|%-5s|%.1s|%%' % ('é', 'é', 'é', 'é', 'ab') }} {{ '%s' % numbers }}",
       "é|'é'|    é|é    |a|% [3, 1, 2]"},
      {"{{ '%d|%+05d|%#x|%.3d|%c|%*d' % (2.9, 7, 255, 7, 233, 3, 1) }}", "2|+0007|0xff|007|é|  1"},
      {"{{ '%f|%.2e|%g|%g' % (1.5, 12345, 1e-5, 100) }} {{ '%(name)s' % user }} {{ '%s-%s' | "
       "format(1, 2) }}",
       "1.500000|1.23e+04|1e-05|100 Ada 1-2"},
      {"{{ '{} {!r} {{}} {k}'.format(1, 'a', k=none) }} {{ '{1}{0.name}{2[0]}'.format(user, 1, "
       "numbers) }}",
       "1 'a' {} None 1Ada3"},
      {"{{ '{:*^6}|{:>{}}|{:08,d}|{:#b}'.format('é', 'a', 3, 1234, 5) }}",
       "**é***|  a|0,001,234|0b101"},
      {"{{ '{:.2f}|{:.3}|{:.3}|{:.0%}|{:+,.1f}'.format(2.675, 1.0, 100.0, 0.125, 1234.5) }}",
       "2.67|1.0|1e+02|12%|+1,234.5"},
  });
}

TEST(JinjaBuiltins, Globals) {
  test::expect_output({
      {"{{ range(3) | list }} {{ range(5, 0, -2) | list }} {{ range(2, 2) | length }} {{ "
       "range(9)[-1] }}",
       "[0, 1, 2] [5, 3, 1] 0 8"},
      {"{{ dict(a=1) }} {{ dict(user, name=0) }} {{ dict([('a', 1)]) }}",
       "{'a': 1} {'name': 0, 'items': 2, '_id': 9} {'a': 1}"},
      {"{% set c = cycler(1, 2) %}{{ c.next() }}{{ c.next() }}{{ c.current }}", "121"},
      {"{% set j = joiner() %}{% for x in numbers %}{{ j() }}{{ x }}{% endfor %}", "3, 1, 2"},
      {"{{ strftime_now('%d %b %Y %% %f%z') | length }}", "20"},
  });
}

}  // namespace
}  // namespace kbit::jinja
