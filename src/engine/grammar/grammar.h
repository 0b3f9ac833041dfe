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

/// The texts that lead from `start` to `end()`.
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
  /// The start of the rule that a call goes through.
  Node callee;
};

/// A context-free language of bytes, as automata that call one another. No rule may call itself
/// before it has read a byte.
class Grammar {
 public:
  /// It grows within `memory`, as do the caches of its matchers.
  explicit Grammar(Reservation memory = {}) : memory_(std::move(memory)) { new_rule(); }

  static Rule root() { return {0}; }
  std::span<const Edge> edges(Node node) const { return edges_[node]; }
  bool is_end(Node node) const { return is_end_[node]; }
  bool is_cut(Node node) const { return is_cut_[node]; }
  const Reservation& memory() const { return memory_; }

  // All that follow throw an Error once the grammar is too large.
  Node new_node();
  Rule new_rule();

  void link(Node from, Node to);
  void bytes(Node from, Node to, int min_byte, int max_byte);
  /// The strings from `low` to `high`, which are equally long. After the first byte they are made
  /// of the digits `min_byte` to `max_byte`, but for a decimal point that both have in the same
  /// place.
  void between(Node from, Node to, std::string_view low, std::string_view high, int min_byte,
               int max_byte);
  /// Any of `words`. They share their beginnings, so that many are as quick to match as one.
  void one_of(Node from, Node to, std::span<const std::string> words);
  /// A text whose last byte leads to `node` must go on from there, whatever else it has matched.
  void make_cut(Node node) { is_cut_[node] = true; }
  // These return the node that they lead to.
  Node literal(Node from, std::string_view text);
  Node call(Node from, Rule rule);

  /// Drops the edges after which no end can be reached, so that whatever has begun can be finished.
  void prune();

 private:
  void add_edge(Node from, const Edge& edge);
  void reserve(std::uint64_t bytes);

  Reservation memory_;
  /// A bound on what building and pruning it take.
  std::uint64_t bytes_ = 0;
  std::vector<std::vector<Edge>> edges_;
  std::vector<bool> is_end_;
  std::vector<bool> is_cut_;
};

}  // namespace kbit::grammar
