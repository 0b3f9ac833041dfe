#include "engine/grammar/notation.h"

#include <algorithm>
#include <utility>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_numbers.h"
#include "base/strings.h"
#include "engine/grammar/regex.h"
#include "text/output/call_pattern.h"
#include "text/output/output_format.h"

namespace kbit::grammar {
namespace {

using ArgumentKind = text::ArgumentSyntax::Kind;

std::string single_quoted(const std::string& text) {
  std::string written = "'";
  for (const char byte : text) {
    const bool is_escaped = byte == '\'' || byte == '\\' || static_cast<unsigned char>(byte) < ' ';
    written += is_escaped ? escape_sequence(byte) : std::string(1, byte);
  }
  return written + "'";
}

}  // namespace

Notation::Notation(Grammar& grammar, text::ArgumentSyntax syntax)
    : g_(grammar),
      syntax_(std::move(syntax)),
      marker_(syntax_.kind == ArgumentKind::bare ? syntax_.after_value : syntax_.delimiter) {
  if (marker_.starts_with(static_cast<char>(text::kSpecialMark))) marker_.clear();
}

Place Notation::outer_place() const {
  return syntax_.kind == ArgumentKind::json ? Place::nested : Place::arguments;
}

Place Notation::place_within(Place place) const {
  const bool is_bare = place == Place::arguments && syntax_.kind == ArgumentKind::bare;
  return is_bare ? Place::bare_parameter : Place::nested;
}

bool Notation::has_bare_keys(Place place) const {
  return place == Place::arguments || syntax_.kind == ArgumentKind::delimited;
}

std::vector<Notation::StringStyle> Notation::string_styles(Place place) const {
  if (place == Place::bare_parameter) return {{"", Escaping::none}};
  if (syntax_.kind == ArgumentKind::delimited) return {{syntax_.delimiter, Escaping::none}};
  if (syntax_.kind != ArgumentKind::python) return {{"\"", Escaping::json}};
  return {{"\"", Escaping::json}, {"'", Escaping::python}};
}

std::vector<std::string> Notation::spellings(const Json& value, Place place) const {
  std::vector<std::string> texts;
  if (value.is_string()) {
    const auto& string = value.get_ref<const std::string&>();
    for (const auto& [quote, escaping] : string_styles(place)) {
      if (escaping == Escaping::none) texts.push_back(quote + string + quote);
      if (escaping == Escaping::json) texts.push_back(dump_json(value));
      if (escaping == Escaping::python) texts.push_back(single_quoted(string));
    }
  } else if (value.is_object() && has_bare_keys(place)) {
    texts.push_back(write_members(value, place));
  } else if (value.is_array() && syntax_.kind == ArgumentKind::delimited) {
    std::vector<std::string> items;
    for (const Json& item : value) items.push_back(spellings(item, Place::nested)[0]);
    texts.push_back(fmt::format("[{}]", fmt::join(items, ",")));
  } else {
    texts.push_back(dump_json(value));
  }
  if (place == Place::bare_parameter || syntax_.kind == ArgumentKind::python) {
    if (value.is_null()) texts.emplace_back("None");
    if (value.is_boolean()) texts.emplace_back(value.get<bool>() ? "True" : "False");
  }
  if (place == Place::bare_parameter) {
    for (std::string& written : texts) written += syntax_.padding;
  }
  return texts;
}

std::string Notation::write_members(const Json& object, Place place) const {
  std::vector<std::string> keys;
  for (const auto& [key, value] : object.get_ref<const Json::object_t&>()) keys.push_back(key);
  order_keys(keys);
  std::vector<std::string> members;
  members.reserve(keys.size());
  for (const std::string& key : keys) {
    members.push_back(syntax_.before_key + key + syntax_.after_key +
                      spellings(object[key], place_within(place))[0] + syntax_.after_value);
  }
  const std::string joined = fmt::format("{}", fmt::join(members, syntax_.separator));
  return place == Place::arguments ? joined : "{" + joined + "}";
}

std::vector<std::string> Notation::key_spellings(const std::string& key, Place place) const {
  if (!has_bare_keys(place)) return spellings(key, Place::nested);
  if (key.empty() || key.find_first_of(")}") == 0 || key.find_first_of(text::kBlanks) == 0 ||
      (key + syntax_.after_key).find(syntax_.after_key) < key.size()) {
    throw error("the model's tool calls cannot hold the property name {}", dump_json(key))
        .cure("use letters, digits and underscores");
  }
  return {key};
}

void Notation::order_keys(std::vector<std::string>& keys) const {
  if (syntax_.sorts_keys) std::ranges::stable_sort(keys, {}, ascii_lower);
}

Rule Notation::character_rule(Escaping escaping, const std::string& excluded) {
  const auto [entry, is_new] = characters_.try_emplace({escaping, excluded});
  if (is_new) {
    const Rule rule = entry->second = g_.new_rule();
    add_character(g_, rule.start, rule.end(), without({{0, kLastCharacter}}, excluded), escaping);
  }
  return entry->second;
}

Node Notation::add_any_key(Node from, Place place) {
  if (!has_bare_keys(place))
    return g_.call(from, string_rule("", 0, Regex::kUnlimited, Place::nested));
  std::string excluded = "\t\r\n<)},";
  if (syntax_.after_key[0] != static_cast<char>(text::kSpecialMark))
    excluded += syntax_.after_key[0];
  const Node end = g_.call(from, character_rule(Escaping::none, excluded + " "));
  g_.link(g_.call(end, character_rule(Escaping::none, excluded)), end);
  return end;
}

/// Builds the product of two automata: one counts characters, and the other tracks how much of the
/// marker the text ends with. If that would be large, the marker's first two bytes stand for it.
Node Notation::add_text_without_marker(Node from, Escaping escaping, std::int64_t min_count,
                                       std::int64_t max_count) {
  constexpr std::int64_t kMaxExactStates = 4096;
  const bool is_limited = max_count != Regex::kUnlimited;
  const std::int64_t last = is_limited ? max_count : min_count;
  const size_t length = last * std::ssize(marker_) <= kMaxExactStates ? marker_.size() : 2;
  const auto new_states = [&] {
    std::vector<Node> states(length);
    for (Node& state : states) state = g_.new_node();
    return states;
  };
  const Node end = g_.new_node();
  std::vector<Node> at = new_states();
  g_.link(from, at[0]);
  for (std::int64_t count = 0; count <= last; ++count) {
    const std::vector<Node> next = count < last ? new_states() : at;
    for (size_t matched = 0; matched < length; ++matched) {
      if (count >= min_count) g_.link(at[matched], end);
      if (is_limited && count == last) continue;
      const char byte = marker_[matched];
      g_.link(g_.call(at[matched], character_rule(escaping, {marker_[0], byte})), next[0]);
      g_.bytes(at[matched], next[1], marker_[0], marker_[0]);
      if (matched > 0 && matched + 1 < length) g_.bytes(at[matched], next[matched + 1], byte, byte);
    }
    at = next;
  }
  return end;
}

Rule Notation::string_rule(std::string_view pattern, std::int64_t min_count, std::int64_t max_count,
                           Place place) {
  const auto [entry, is_new] = strings_.try_emplace({pattern, min_count, max_count, place});
  if (!is_new) return entry->second;

  const Rule rule = entry->second = g_.new_rule();
  if (min_count > max_count) return rule;
  const Regex regex =
      pattern.empty() ? Regex::any_text(min_count, max_count) : Regex::parse(pattern);
  const auto [shortest, longest] = regex.lengths();
  if (shortest < min_count || longest > max_count) {
    throw error("the schema keyword '{}' is not enforced beside 'pattern' or 'format'",
                shortest < min_count ? "minLength" : "maxLength")
        .cure("put the length into the pattern, as in ^[a-z]{{2,8}}$");
  }
  for (const auto& [quote, escaping] : string_styles(place)) {
    const Node opened = g_.literal(rule.start, quote);
    const Node written = pattern.empty() && !marker_.empty()
                             ? add_text_without_marker(opened, escaping, min_count, max_count)
                             : regex.add_to(g_, opened, escaping, marker_.substr(0, 1));
    g_.link(g_.literal(written, quote), rule.end());
  }
  return rule;
}

}  // namespace kbit::grammar
