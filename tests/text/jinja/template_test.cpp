// What a rendering reports besides its text, and the use of a Template.
#include <future>
#include <vector>

#include "text/jinja/cases.h"

namespace kbit::jinja {
namespace {

/// Expects the output with « and » around each untrusted span.
void expect_untrusted(std::initializer_list<test::Case> cases) {
  for (const test::Case& one : cases) {
    const Rendered rendered = test::render(one.source);
    std::string shown;
    size_t copied = 0;
    for (const auto [begin, end] : rendered.untrusted) {
      shown += rendered.text.substr(copied, begin - copied) + "«" +
               rendered.text.substr(begin, end - begin) + "»";
      copied = end;
    }
    EXPECT_EQ(shown + rendered.text.substr(copied), one.expected) << one.source;
  }
}

TEST(JinjaUntrusted, MarksStringsAndKeysOnly) {
  expect_untrusted({
      {"{{ own }}{{ word }}{{ n }}{{ nothing }}", "<s>«héllo 世界»7None"},
      {"{{ user.name }}{{ '' }}{{ user.name }}.{{ word[:0] }}", "«AdaAda»."},
      {"{% for key in user %}{{ key }},{% endfor %}", "«name»,«items»,«_id»,"},
      {"{{ {'Ada': own}[user.name] }}", "<s>"},
  });
}

TEST(JinjaUntrusted, FollowsStringOperations) {
  expect_untrusted({
      {"{{ '<|' + turns[0].role + '|>' ~ user.name }}", "<|«user»|>«Ada»"},
      {"{{ ('ab' + word + 'c')[1:4] }} {{ (word + '!')[:-4:-1] }}", "b«hé» !«界世»"},
      {"{{ (' ' + user.name + '! ') | trim }} {{ user.name.strip('A') }}", "«Ada»! «da»"},
      {"{{ ('<' + word + '>').split() | join('-') }}", "<«héllo»-«世界»>"},
      {"{{ word.replace('ll', own) }} {{ own | replace('s', user.name) }}",
       "«hé»<s>«o 世界» <«Ada»>"},
      {"{{ ('ß' + word + 'x') | upper }} {{ (user.name + '.') * 2 }}",
       "SS«HÉLLO 世界»X «Ada».«Ada»."},
      {"{{ user.name | center(5) }}|{{ quoted | indent(1) }}", " «Ada» |«a\"»\n «<»"},
      {"{% for c in 'x' + user.name %}{{ c }}.{% endfor %}", "x.«A».«d».«a»."},
      {"{{ '<%4s>' % user.name }} {{ '<{}>'.format(user.name) }}", "< «Ada»> <«Ada»>"},
      {"{{ pattern.format(own) }} {{ strftime_now(user.name) }}", "«<»<s>«>» «Ada»"},
  });
}

TEST(JinjaUntrusted, FollowsEscaping) {
  expect_untrusted({
      {"{{ [quoted, own] | tojson }}", R"(["«a\"\n<»", "<s>"])"},
      {"{{ tree[1] | tojson }} {{ word[1] | tojson(true) }}", R"({"«id»": 4} "«\u00e9»")"},
      {"{{ [quoted, own] }} {{ tree[1] }}", R"(['«a"\n<»', '<s>'] {'«id»': 4})"},
      {"{{ (quoted[3] + '>') | e }} {{ word[:2] | urlencode }}", "«&lt;»&gt; «h%C3%A9»"},
  });
}

TEST(JinjaUntrusted, FollowsStatements) {
  expect_untrusted({
      {"{% macro f(a) %}<{{ a }}>{% endmacro %}{{ f(user.name)[1:] }}", "«Ada»>"},
      {"{% macro f() %}{{ kwargs }}{% endmacro %}{{ f(**tree[1]) }}", "{'«id»': 4}"},
      {"{% set a %}<{{ user.name }}>{% endset %}{{ namespace(a=a).a }}", "<«Ada»>"},
      {"{% filter lower %}X{{ user.name }}{% endfilter %}", "x«ada»"},
      {"{{ turns | map(attribute='text') | sort | join(own) }}", "«bye»<s>«Hi»<s>«yo»"},
      {"{{ user.name }}{% generation %}{{ user.name }}!{% endgeneration %}", "«AdaAda»!"},
  });
}

TEST(JinjaGeneration, WritesItsBody) {
  const std::string open = "{% generation %}";
  const std::string close = "{% endgeneration %}";
  const auto text_of = [](const std::string& source) { return test::render(source).text; };
  EXPECT_EQ(text_of("é" + open + "<{{ word }}>" + close + "b"), "é<héllo 世界>b");
  EXPECT_EQ(text_of("{% for x in 'ab' %}" + open + "{{ x }}" + close + "{% endfor %}"), "ab");
  EXPECT_EQ(text_of(open + "a" + open + "b" + close + "c" + close + open + close), "abc");
  EXPECT_EQ(text_of("{% macro f() %} " + open + "a" + close + "{% endmacro %}x{{ f() | trim }}"),
            "xa");
}

TEST(JinjaTemplate, PrefersTheUntrustedVariable) {
  const Rendered rendered = Template("{{ a }}").render(Json{{"a", "x"}}, Json{{"a", "yz"}});
  EXPECT_EQ(rendered.text, "yz");
  EXPECT_THAT(rendered.untrusted, testing::ElementsAre(Span{.begin = 0, .end = 2}));
}

TEST(JinjaTemplate, RendersOnManyThreads) {
  const Template shared(
      "{% set s = namespace(sum=0) %}{% for i in range(500) %}{% set s.sum = s.sum + k %}"
      "{% endfor %}{{ 'sum ' ~ s.sum }}");
  std::vector<std::future<std::string>> results(4);
  for (size_t k = 0; k < results.size(); ++k) {
    results[k] = std::async(std::launch::async,
                            [shared, k] { return shared.render(Json{{"k", k}}, nullptr).text; });
  }
  for (size_t k = 0; k < results.size(); ++k) {
    EXPECT_EQ(results[k].get(), "sum " + std::to_string(500 * k));
  }
}

}  // namespace
}  // namespace kbit::jinja
