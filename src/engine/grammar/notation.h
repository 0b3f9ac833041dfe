#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "base/json.h"
#include "engine/grammar/grammar.h"
#include "engine/grammar/json_scalars.h"
#include "text/output/tool_syntax.h"

namespace kbit::grammar {

/// Where a value stands in a tool call. In JSON, every value is `nested`.
enum class Place { arguments, bare_parameter, nested };

/// How the values that a schema describes are written: as JSON, or in a tool call's own syntax.
class Notation {
 public:
  /// The grammar, and the patterns that `string_rule` is given, must outlive the notation.
  explicit Notation(Grammar& grammar, text::ArgumentSyntax syntax = {});

  Grammar& grammar() const { return g_; }
  const text::ArgumentSyntax& syntax() const { return syntax_; }
  /// The place of a whole value, and the place of a member of an object that is at `place`.
  Place outer_place() const;
  Place place_within(Place place) const;

  /// Returns the texts that stand for `value`.
  std::vector<std::string> spellings(const Json& value, Place place) const;
  /// Returns the texts that stand for a key of an object at `place`, without what surrounds them.
  std::vector<std::string> key_spellings(const std::string& key, Place place) const;
  /// Puts the keys of an object into the order in which the model writes them.
  void order_keys(std::vector<std::string>& keys) const;

  /// Matches the strings of `min_count` to `max_count` characters that match `pattern`, if that is
  /// not empty. No string contains the marker that would end it or its parameter.
  Rule string_rule(std::string_view pattern, std::int64_t min_count, std::int64_t max_count,
                   Place place);
  /// Matches any key of an object at `place`, and returns the node after it.
  Node add_any_key(Node from, Place place);

 private:
  struct StringStyle {
    std::string quote;
    Escaping escaping;
  };

  bool has_bare_keys(Place place) const;
  std::vector<StringStyle> string_styles(Place place) const;
  std::string write_members(const Json& object, Place place) const;
  /// Matches one character that is not among `excluded`.
  Rule character_rule(Escaping escaping, const std::string& excluded);
  Node add_text_without_marker(Node from, Escaping escaping, std::int64_t min_count,
                               std::int64_t max_count);

  Grammar& g_;
  text::ArgumentSyntax syntax_;
  /// The text that must not occur in a string. It is empty if only a special token ends one.
  std::string marker_;
  std::map<std::tuple<std::string_view, std::int64_t, std::int64_t, Place>, Rule> strings_;
  std::map<std::tuple<Escaping, std::string>, Rule> characters_;
};

}  // namespace kbit::grammar
