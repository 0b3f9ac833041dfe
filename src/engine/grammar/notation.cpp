#include "engine/grammar/notation.h"

#include <algorithm>
#include <array>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_numbers.h"
#include "base/strings.h"
#include "engine/grammar/schema/values.h"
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

/// The place of a key's own text.
Place place_of_key(Place place) {
  return place == Place::unique_item ? place : Place::nested;
}

}  // namespace

Notation::Notation(Grammar& grammar, text::ArgumentSyntax syntax)
    : g_(grammar),
      syntax_(std::move(syntax)),
      marker_(syntax_.kind == ArgumentKind::bare ? syntax_.after_value : syntax_.delimiter),
      space_(add_whitespace(g_)),
      budget_(g_.memory().sibling()) {
  if (marker_.starts_with(static_cast<char>(text::kSpecialMark))) marker_.clear();
}

Place Notation::outer_place() const {
  return syntax_.kind == ArgumentKind::json ? Place::nested : Place::arguments;
}

Place Notation::place_within(Place place) const {
  const bool is_bare = place == Place::arguments && syntax_.kind == ArgumentKind::bare;
  return is_bare ? Place::bare_parameter : place_of_key(place);
}

bool Notation::has_bare_keys(Place place) const {
  return place == Place::arguments || syntax_.kind == ArgumentKind::delimited;
}

std::vector<Notation::StringStyle> Notation::string_styles(Place place) const {
  if (place == Place::bare_parameter) return {{"", Escaping::none}};
  if (syntax_.kind == ArgumentKind::delimited) return {{syntax_.delimiter, Escaping::none}};
  if (syntax_.kind != ArgumentKind::python || place == Place::unique_item)
    return {{"\"", Escaping::json}};
  return {{"\"", Escaping::json}, {"'", Escaping::python}};
}

std::vector<std::string> Notation::spellings(const Json& value, Place place) const {
  std::vector<std::string> texts;
  if (value.is_string()) {
    const auto& string = value.get_ref<const std::string&>();
    if (!marker_.empty() && string.find(marker_) != std::string::npos) return {};
    for (const auto& [quote, escaping] : string_styles(place)) {
      if (escaping == Escaping::none) texts.push_back(quote + string + quote);
      if (escaping == Escaping::json) texts.push_back(dump_json(value));
      if (escaping == Escaping::python) texts.push_back(single_quoted(string));
    }
    return texts;
  }
  if (place == Place::unique_item) return {canonical_text(value)};
  texts.push_back(dump_json(value));
  if (place == Place::bare_parameter || syntax_.kind == ArgumentKind::python) {
    if (value.is_null()) texts.emplace_back("None");
    if (value.is_boolean()) texts.emplace_back(value.get<bool>() ? "True" : "False");
  }
  return texts;
}

Node Notation::add_constants(Node from, std::span<const Json* const> values, Place place) {
  const Node to = g_.new_node();
  std::vector<std::string> texts;
  for (const Json* value : values) {
    if (value->is_structured()) {
      g_.link(add_structure(from, *value, place), to);
      continue;
    }
    for (std::string& written : spellings(*value, place)) {
      budget_.spend_on_text(written.size());
      texts.push_back(std::move(written));
    }
  }
  g_.one_of(from, to, texts);
  return to;
}

Node Notation::add_structure(Node from, const Json& value, Place place) {
  const bool has_brackets = place != Place::arguments;
  if (has_brackets) from = add_marked(from, value.is_array() ? '[' : '{', marks::kOpens);
  const auto add_member = [&](size_t index, const std::string_view* key, const Json& member) {
    if (index > 0) from = g_.literal(from, has_brackets ? "," : syntax_.separator);
    if (key != nullptr) from = g_.call(from, key_rule(*key, place));
    from = end_member(add_constants(from, std::array{&member}, place_within(place)), place);
  };
  if (value.is_array()) {
    for (size_t i = 0; i < value.size(); ++i) add_member(i, nullptr, value[i]);
  } else {
    std::vector<std::string_view> keys;
    std::map<std::string_view, const Json*> members;
    for (const auto& [key, member] : value.get_ref<const Json::object_t&>())
      members[keys.emplace_back(key)] = &member;
    order_keys(keys, place);
    for (size_t i = 0; i < keys.size(); ++i) add_member(i, &keys[i], *members[keys[i]]);
  }
  return has_brackets ? add_marked(from, value.is_array() ? ']' : '}', marks::kCloses) : from;
}

Rule Notation::string_rule(const Strings& strings, Place place) {
  const auto [entry, is_new] = strings_.try_emplace({strings, place});
  if (!is_new) return entry->second;
  const Rule rule = entry->second = g_.new_rule();
  for (const auto& [quote, escaping] : string_styles(place)) {
    const Node written =
        string_rules_.add(g_.literal(rule.start, quote), strings, escaping, marker_);
    g_.link(g_.literal(written, quote), rule.end());
  }
  return rule;
}

Rule Notation::number_rule(const Numbers& numbers, Place place) {
  const bool is_canonical = place == Place::unique_item;
  const auto [entry, is_new] = numbers_.try_emplace({numbers, is_canonical});
  if (!is_new) return entry->second;
  const Rule rule = entry->second = g_.new_rule();
  add_numbers(g_, rule.start, rule.end(), numbers, is_canonical);
  return rule;
}

Node Notation::add_marked(Node from, char byte, Marks added) {
  const Node after = g_.literal(from, {&byte, 1});
  g_.mark(after, added);
  return after;
}

Node Notation::open(Node from, char bracket, Place place, Marks item_marks) {
  if (place == Place::arguments) return from;
  return add_marked(from, bracket, marks::kOpens | item_marks);
}

Node Notation::add_space(Node from, Place place) {
  return place == Place::arguments ? from : g_.call(from, space_);
}

Node Notation::separate(Node from, Place place, Marks item_marks) {
  if (place == Place::arguments) return g_.literal(from, syntax_.separator);
  return g_.call(add_marked(from, ',', item_marks), space_);
}

Node Notation::close(Node from, char bracket, Place place, Marks item_marks) {
  if (place == Place::arguments) return from;
  return add_marked(g_.call(from, space_), bracket, marks::kCloses | item_marks);
}

void Notation::order_keys(std::vector<std::string_view>& keys, Place place) {
  if (place == Place::unique_item) {
    std::map<size_t, std::string_view> ranked;
    for (const std::string_view key : keys)
      ranked[key_ranks_.try_emplace(std::string(key), key_ranks_.size()).first->second] = key;
    keys.clear();
    for (const auto& [rank, key] : ranked) keys.push_back(key);
  }
  if (syntax_.sorts_keys) std::ranges::stable_sort(keys, {}, ascii_lower);
}

void Notation::end_key(Node from, Rule rule, Place place, Marks item_marks) {
  if (place == Place::arguments) return g_.link(g_.literal(from, syntax_.after_key), rule.end());
  const Node colon = add_marked(from, ':', item_marks);
  g_.link(colon, rule.end());
  g_.link(add_marked(colon, ' ', marks::kBlank), rule.end());
}

Rule Notation::key_rule(std::string_view key, Place place) {
  budget_.spend_on_text(key.size());
  const auto [entry, is_new] = named_keys_.try_emplace({std::string(key), place});
  if (!is_new) return entry->second;
  const std::string& name = entry->first.first;
  const bool is_bare = has_bare_keys(place);
  if (is_bare &&
      (name.empty() || name.find_first_of(")}") == 0 || name.find_first_of(text::kBlanks) == 0 ||
       (name + syntax_.after_key).find(syntax_.after_key) < name.size())) {
    throw error("the model's tool calls cannot hold the property name {}", dump_json(name))
        .cure("use letters, digits and underscores");
  }
  const Rule rule = entry->second = g_.new_rule();
  const Node start = g_.literal(rule.start, place == Place::arguments ? syntax_.before_key : "");
  const Node written = g_.new_node();
  g_.one_of(start, written, is_bare ? std::vector{name} : spellings(name, place_of_key(place)));
  end_key(written, rule, place, 0);
  return rule;
}

Rule Notation::key_rule(Strings keys, Place place, Marks item_marks) {
  const auto [entry, is_new] = other_keys_.try_emplace({keys, place, item_marks});
  if (!is_new) return entry->second;
  const Rule rule = entry->second = g_.new_rule();
  if (!has_bare_keys(place)) {
    const Place own = item_marks != 0 ? Place::unique_item : place_of_key(place);
    end_key(g_.call(rule.start, string_rule(keys, own)), rule, place, item_marks);
    return rule;
  }
  std::string excluded = R"(\t\r\n<)},)";
  if (syntax_.after_key[0] != static_cast<char>(text::kSpecialMark))
    excluded += fmt::format("\\x{:02x}", static_cast<unsigned char>(syntax_.after_key[0]));
  keys.set = sets_.both(keys.set, sets_.matching(fmt::format("^[^ {0}][^{0}]*$", excluded)));
  const Node start = g_.literal(rule.start, place == Place::arguments ? syntax_.before_key : "");
  end_key(string_rules_.add(start, keys, Escaping::none), rule, place, item_marks);
  return rule;
}

Node Notation::end_member(Node from, Place place) {
  return place == Place::arguments ? g_.literal(from, syntax_.after_value) : from;
}

}  // namespace kbit::grammar
