#pragma once

#include <cstdint>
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
  const Reservation& memory() const { return memory_; }

  // The methods that follow throw an Error once the grammar is too large.
  Node new_node();
  Rule new_rule();

  /// Adds an epsilon edge.
  void link(Node from, Node to);
  /// Adds an edge for a range of bytes, both ends included.
  void bytes(Node from, Node to, int min_byte, int max_byte);
  /// Matches the strings from `low` to `high`, which are equally long. After the first byte they
  /// are made of the digits `min_byte` to `max_byte`, except for a decimal point at the same index
  /// in both.
  void between(Node from, Node to, std::string_view low, std::string_view high, int min_byte,
               int max_byte);
  /// Matches any of `words`. They form a trie, so many are as quick to match as one.
  void one_of(Node from, Node to, std::span<const std::string> words);
  /// Makes `node` a cut: once a byte leads to it, the matcher drops every other alternative.
  void make_cut(Node node) { is_cut_[node] = true; }
  // These two return the node after what they match.
  Node literal(Node from, std::string_view text);
  Node call(Node from, Rule rule);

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
};

}  // namespace kbit::grammar
