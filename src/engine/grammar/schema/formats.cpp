#include "engine/grammar/schema/formats.h"

#include <functional>
#include <map>
#include <string>
#include <utility>

#include <fmt/core.h>

namespace kbit::grammar {
namespace {

using FormatPatterns = std::map<std::string, std::string, std::less<>>;

void add_time_formats(FormatPatterns& formats) {
  const std::string date =
      R"((?:[12]\d{3}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30))"
      R"(|(?:0[13578]|1[02])-31)|(?:[12]\d(?:0[48]|[2468][048]|[13579][26])|2000)-02-29))";
  const std::string clock = R"((?:[01]\d|2[0-3]):[0-5]\d)";
  const std::string time = clock + R"(:[0-5]\d(?:\.\d{1,9})?(?:Z|[+-])" + clock + ")";
  const std::string seconds = R"(\d{1,4}S)";
  const std::string minutes = R"(\d{1,4}M(?:)" + seconds + ")?";
  const std::string hours = R"(T(?:\d{1,4}H(?:)" + minutes + ")?|" + minutes + "|" + seconds + ")";
  const std::string days = R"((?:\d{1,4}D|\d{1,4}M(?:\d{1,4}D)?|\d{1,4}Y(?:\d\d?M(?:\d\d?D)?)?))";
  formats["date"] = date;
  formats["time"] = time;
  formats["date-time"] = date + "T" + time;
  formats["duration"] = R"(P(?:\d{1,4}W|)" + hours + "|" + days + "(?:" + hours + ")?)";
}

/// Eight groups, or fewer around one "::".
std::string ipv6_pattern() {
  const std::string group = "[0-9a-f]{1,4}";
  const auto groups = [&](int least, int most) {
    return fmt::format("{0}(?::{0}){{{1},{2}}}", group, least - 1, most - 1);
  };
  std::string pattern = "(?:" + groups(8, 8);
  for (int before = 0; before <= 6; ++before) {
    pattern += fmt::format("|{}::", before > 0 ? groups(before, before) : "");
    if (before < 6) pattern += "(?:" + groups(1, 6 - before) + ")?";
  }
  return pattern + ")";
}

void add_address_formats(FormatPatterns& formats) {
  const std::string octet = R"((?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  const std::string ipv4 = octet + "(?:\\." + octet + "){3}";
  const std::string ipv6 = ipv6_pattern();
  formats["ipv4"] = ipv4;
  formats["ipv6"] = ipv6;
  formats["ipvanyaddress"] = ipv4 + "|" + ipv6;
  formats["ipv4interface"] = ipv4 + R"(/(?:3[0-2]|[12]?\d))";
  formats["ipv6interface"] = ipv6 + R"(/(?:12[0-8]|1[01]\d|[1-9]?\d))";
  formats["ipvanyinterface"] = formats["ipv4interface"] + "|" + formats["ipv6interface"];
  // The bits after a network's prefix are zero.
  formats["ipv4network"] =
      fmt::format(R"(0\.0\.0\.0/0|{0}\.0\.0\.0/(?:[89]|1[0-5])|{0}\.{0}\.0\.0/(?:1[6-9]|2[0-3])|)"
                  R"({0}\.{0}\.{0}\.0/(?:2[4-9]|3[01])|{1}/32|172\.16\.0\.0/12)",
                  octet, ipv4);
  formats["ipv6network"] =
      "::/0|[0-9a-f]{1,4}(?:::/16|:[0-9a-f]{1,4}(?:::/32|:[0-9a-f]{1,4}(?:::/48|:[0-9a-f]{1,4}::/"
      "64)))";
  formats["ipvanynetwork"] = formats["ipv4network"] + "|" + formats["ipv6network"];

  const std::string label = "[a-z0-9]{1,24}(?:-[a-z0-9]{1,12}){0,2}";
  const std::string domain = "(?:" + label + "\\.){1,3}[a-z]{2,12}";
  const std::string email = R"([\w+-]{1,20}(?:\.[\w+-]{1,20}){0,2}@)" + domain;
  formats["hostname"] = formats["idn-hostname"] = "(?:" + label + "\\.){0,3}" + label;
  formats["email"] = formats["idn-email"] = email;
  formats["name-email"] = "(?:[A-Za-z]{1,20} ){1,3}<" + email + ">|" + email;

  const std::string part = R"((?:[\w.~/?=&+,;:@!$()*-]|%[0-9A-F]{2}))";
  const std::string port = R"((?::(?:[1-9]\d{0,3}|[1-5]\d{4}))?)";
  // Loops keep the automaton small where a maxLength multiplies its states.
  const std::string host = R"((?:[a-z0-9]+(?:-[a-z0-9]+)*\.)+[a-z]{2,}|localhost|)" + ipv4;
  formats["uri"] = formats["iri"] =
      "https?://(?:" + host + ")" + port + "(?:[/?]" + part + "*)?(?:#" + part + "*)?";
  formats["any-uri"] = "[a-z][a-z0-9+.-]*:" + part + "*(?:#" + part + "*)?";
  formats["uri-reference"] = formats["iri-reference"] =
      R"((?:[a-z][a-z0-9+.-]*:)?(?://[a-z0-9.-]+)" + port + R"(|[\w.~-]*)(?:/[\w.~-]+)*/?(?:\?)" +
      part + "*)?(?:#" + part + "*)?";
  formats["uri-template"] = "(?:" + part + R"(|\{[+#./;?&]?\w+(?:,\w+)*\})*)";
}

FormatPatterns format_patterns() {
  FormatPatterns formats;
  add_time_formats(formats);
  add_address_formats(formats);
  formats["uuid"] = "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}";
  for (int version = 1; version <= 8; ++version) {
    formats[fmt::format("uuid{}", version)] =
        fmt::format("{0}{{8}}-{0}{{4}}-{1}{0}{{3}}-[89ab]{0}{{3}}-{0}{{12}}", "[0-9a-f]", version);
  }
  const std::string pointer = "(?:/(?:[^~/]|~[01])*)*";
  formats["json-pointer"] = pointer;
  formats["relative-json-pointer"] = R"((?:0|[1-9]\d{0,3})(?:#|)" + pointer + ")";
  for (const auto& [name, digit] :
       {std::pair{"base64", "[A-Za-z0-9+/]"}, std::pair{"base64url", "[A-Za-z0-9_-]"}}) {
    formats[name] = fmt::format("(?:{0}{{4}})*(?:{0}[AQgw]==|{0}{{2}}[AEIMQUYcgkosw048]=)?", digit);
  }
  formats["fraction"] = R"(-?\d{1,18}(?:/[1-9]\d{0,17})?)";
  // Regular expressions with one level of groups.
  const std::string escape = R"(\\[dDsSwW.^$*+?()\[\]{}|/\\-])";
  const std::string atom = R"([^\\^$*+?()\[\]{}|]|)" + escape +
                           R"(|\[\^?(?:a-[fz]|A-[FZ]|[01]-9|[\w .,:;@/+]|)" + escape + R"()+-?\])";
  const std::string count = R"((?:[*+?]\??|\{\d\d?,?\}|\{[01],[1-9]\d?\})?)";
  const std::string flat = "(?:(?:" + atom + ")" + count + "|[|^$])";
  formats["regex"] = "(?:" + flat + R"(|\((?:\?:)?)" + flat + R"(*\))" + count + ")*";
  return formats;
}

}  // namespace

std::optional<std::string_view> pattern_of_format(std::string_view format, bool has_pattern) {
  static const FormatPatterns kPatterns = format_patterns();
  const bool is_any_uri = has_pattern && (format == "uri" || format == "iri");
  const auto found = kPatterns.find(is_any_uri ? "any-uri" : format);
  if (found == kPatterns.end()) return {};
  return found->second;
}

}  // namespace kbit::grammar
