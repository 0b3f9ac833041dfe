#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/request_memory.h"

namespace kbit::grammar {

using Node = std::int32_t;

/// A nonterminal. It matches the texts that lead from `start` to `end()`.
struct Rule {
  Node start;

  Node end() const { return start + 1; }
};

/// Limits on a count, such as a length or a number of repetitions. Both ends are included.
struct Count {
  static constexpr std::int64_t kUnlimited = std::numeric_limits<std::int32_t>::max();

  bool is_limited() const { return max != kUnlimited; }
  bool is_empty() const { return min > max; }
  bool holds(std::int64_t count) const { return count >= min && count <= max; }
  Count operator&(Count other) const {
    return {std::max(min, other.min), std::min(max, other.max)};
  }
  /// The limits on what may follow the first `done`.
  Count after(std::int64_t done) const {
    return {std::max<std::int64_t>(min - done, 0), is_limited() ? max - done : max};
  }
  /// The counts that are too small, and those that are too large.
  Count below() const { return {0, min - 1}; }
  Count above() const { return {max + 1, kUnlimited}; }
  auto operator<=>(const Count&) const = default;

  std::int64_t min = 0;
  std::int64_t max = kUnlimited;
};

/// Bit flags that say what the byte before a node does in a JSON value. With them the matcher keeps
/// the items of an array, or the keys of an object, distinct, which no context-free grammar can.
using Marks = std::uint8_t;
namespace marks {
/// Every array and object has these two on its brackets.
inline constexpr Marks kOpens = 1, kCloses = 2;
/// An item starts after a byte with `kStartsItem`, and stops before one with `kEndsItem`. Its text
/// must differ from that of the earlier items between the same brackets.
inline constexpr Marks kStartsItem = 4, kEndsItem = 8;
/// The byte is optional white space, and no part of an item's text.
inline constexpr Marks kBlank = 16;
}  // namespace marks

struct Edge {
  enum class Kind : std::uint8_t { byte, epsilon, call };

  Kind kind;
  std::uint8_t min_byte;
  std::uint8_t max_byte;
  Node to;
  /// For a call, the start of the rule that it matches.
  Node callee;
};

/// A context-free grammar over bytes for constrained decoding, as a recursive transition network:
/// each rule is an NFA whose edges may call other rules. Left recursion is not allowed.
class Grammar {
 public:
  /// The grammar and its matchers' caches are charged to `memory`.
  explicit Grammar(Reservation memory = {}) : memory_(std::move(memory)) { new_rule(); }

  static Rule root() { return {0}; }
  std::span<const Edge> edges(Node node) const { return edges_[node]; }
  bool is_end(Node node) const { return is_end_[node]; }
  bool is_cut(Node node) const { return is_cut_[node]; }
  Marks marks_of(Node node) const { return marks_[node]; }
  bool has_distinct_items() const { return has_distinct_items_; }
  Node size() const { return static_cast<Node>(edges_.size()); }
  const Reservation& memory() const { return memory_; }

  // The methods that follow throw an Error once the grammar is too large.
  Node new_node();
  Rule new_rule();

  /// Adds an epsilon edge.
  void link(Node from, Node to);
  /// Adds an edge for a range of bytes, both ends included.
  void bytes(Node from, Node to, int min_byte, int max_byte);
  /// Matches the UTF-8 characters from `low` to `high`, which are equally long.
  void between(Node from, Node to, std::string_view low, std::string_view high);
  /// Matches any of `words`. They form a trie, so many are as quick to match as one.
  void one_of(Node from, Node to, std::span<const std::string> words);
  /// Makes `node` a cut: once a byte leads to it, the matcher drops every other alternative.
  void make_cut(Node node) { is_cut_[node] = true; }
  void mark(Node node, Marks added);
  void call(Node from, Node to, Rule rule);
  // The next three return the node after what they match.
  Node literal(Node from, std::string_view text);
  Node call(Node from, Rule rule);
  /// `rule` must not match the empty text. The size grows with the logarithm of a large count.
  Node repeat(Node from, Rule rule, Count count);

  /// Notes a rule with distinct items that has no match if there are too few different items.
  /// `finish_grammar` tests it.
  void add_probe(Rule rule) { probes_.push_back(rule); }
  std::span<const Rule> probes() const { return probes_; }

  /// Removes the dead ends, so that every prefix that the grammar accepts can be completed.
  void prune();

 private:
  void add_edge(Node from, const Edge& edge);
  void reserve(std::uint64_t bytes);

  Reservation memory_;
  /// An upper bound on the memory that building and pruning the grammar take.
  std::uint64_t bytes_ = 0;
  std::vector<std::vector<Edge>> edges_;
  std::vector<bool> is_end_;
  std::vector<bool> is_cut_;
  std::vector<Marks> marks_;
  bool has_distinct_items_ = false;
  std::vector<Rule> probes_;
};

}  // namespace kbit::grammar
