#include "engine/grammar/grammar.h"

#include <map>

#include "base/error.h"

namespace kbit::grammar {

void Grammar::reserve(std::uint64_t bytes) {
  constexpr std::uint64_t kStep = 32 << 10;
  bytes_ += bytes;
  if (bytes_ <= memory_.size()) return;
  memory_.cover(bytes_ + kStep,
                {"its schemas", "shorten them, or lower the counts in their patterns"});
}

void Grammar::add_edge(Node from, const Edge& edge) {
  reserve(64);
  edges_[from].push_back(edge);
}

Node Grammar::new_node() {
  constexpr size_t kMaxNodes = 400'000;
  if (edges_.size() == kMaxNodes) {
    throw error("the schema needs more than {} states", kMaxNodes)
        .cure("shorten it, or lower the counts in its patterns and the maxLength beside them");
  }
  reserve(192);
  edges_.emplace_back();
  is_end_.push_back(false);
  is_cut_.push_back(false);
  marks_.push_back(0);
  return static_cast<Node>(edges_.size() - 1);
}

Rule Grammar::new_rule() {
  const Rule rule{new_node()};
  const Node end = new_node();
  is_end_[end] = true;
  return rule;
}

void Grammar::link(Node from, Node to) {
  add_edge(from, {.kind = Edge::Kind::epsilon, .to = to});
}

void Grammar::bytes(Node from, Node to, int min_byte, int max_byte) {
  if (min_byte > max_byte) return;
  add_edge(from, {Edge::Kind::byte, static_cast<std::uint8_t>(min_byte),
                  static_cast<std::uint8_t>(max_byte), to});
}

void Grammar::between(Node from, Node to, std::string_view low, std::string_view high) {
  constexpr int kMinContinuation = 0x80;
  constexpr int kMaxContinuation = 0xBF;
  // The bytes so far are a prefix of both bounds, of one, or of neither. -1 means unreachable.
  Node both = from;
  Node at_low = -1;
  Node at_high = -1;
  Node inside = -1;
  for (size_t i = 0; i < low.size(); ++i) {
    const int a = static_cast<unsigned char>(low[i]);
    const int b = static_cast<unsigned char>(high[i]);
    Node next[4] = {-1, -1, -1, -1};
    const auto step = [&](Node source, int target, int begin, int end) {
      if (source < 0 || begin > end) return;
      if (next[target] < 0) next[target] = i + 1 == low.size() ? to : new_node();
      bytes(source, next[target], begin, end);
    };
    step(both, a == b ? 0 : 1, a, a);
    if (a != b) step(both, 2, b, b);
    step(both, 3, a + 1, b - 1);
    step(at_low, 1, a, a);
    step(at_low, 3, a + 1, kMaxContinuation);
    step(at_high, 2, b, b);
    step(at_high, 3, kMinContinuation, b - 1);
    step(inside, 3, kMinContinuation, kMaxContinuation);
    both = next[0];
    at_low = next[1];
    at_high = next[2];
    inside = next[3];
  }
}

void Grammar::one_of(Node from, Node to, std::span<const std::string> words) {
  std::map<std::pair<Node, char>, Node> children;
  for (const std::string& word : words) {
    Node at = from;
    for (const char& byte : word) {
      const auto [child, is_new] = children.try_emplace({at, byte});
      if (is_new) child->second = literal(at, {&byte, 1});
      at = child->second;
    }
    link(at, to);
  }
}

Node Grammar::literal(Node from, std::string_view text) {
  for (const unsigned char byte : text) {
    const Node next = new_node();
    bytes(from, next, byte, byte);
    from = next;
  }
  return from;
}

void Grammar::mark(Node node, Marks added) {
  marks_[node] |= added;
  has_distinct_items_ = has_distinct_items_ || (added & marks::kStartsItem) != 0;
}

void Grammar::call(Node from, Node to, Rule rule) {
  add_edge(from, {.kind = Edge::Kind::call, .to = to, .callee = rule.start});
}

Node Grammar::call(Node from, Rule rule) {
  const Node to = new_node();
  call(from, to, rule);
  return to;
}

Node Grammar::repeat(Node from, Rule rule, Count count) {
  constexpr std::int64_t kMaxChain = 512;
  constexpr std::int64_t kBlock = 128;
  const Node to = new_node();
  if (count.is_empty()) return to;
  const std::int64_t longest = count.is_limited() ? count.max : count.min;
  if (longest <= kMaxChain) {
    for (std::int64_t done = 0; done < longest; ++done) {
      if (done >= count.min) link(from, to);
      from = call(from, rule);
    }
    link(from, to);
    if (!count.is_limited()) call(to, to, rule);
    return to;
  }
  const Rule block = new_rule();
  link(repeat(block.start, rule, {kBlock, kBlock}), block.end());
  const auto add = [&](Count blocks, Count rest) {
    link(repeat(repeat(from, block, blocks), rule, rest), to);
  };
  // First come the blocks that are needed, then any number of blocks but the most, then the most.
  const std::int64_t needed = count.min / kBlock;
  const std::int64_t most = longest / kBlock;
  if (needed > 0) {
    add({needed, needed}, count.after(needed * kBlock));
  } else {
    add({0, 0}, {count.min, kBlock - 1});
    add({1, most - 1}, {0, kBlock - 1});
    add({most, most}, {0, count.max % kBlock});
  }
  return to;
}

void Grammar::prune() {
  std::vector<bool> is_live = is_end_;
  const auto is_open = [&](const Edge& edge) {
    return is_live[edge.to] && (edge.kind != Edge::Kind::call || is_live[edge.callee]);
  };
  // For each node, the edges that need it to be live.
  std::vector<std::vector<std::pair<Node, const Edge*>>> waiting(edges_.size());
  std::vector<Node> found;
  for (Node node = 0; node < std::ssize(edges_); ++node) {
    if (is_live[node]) found.push_back(node);
    for (const Edge& edge : edges_[node]) {
      waiting[edge.to].emplace_back(node, &edge);
      if (edge.kind == Edge::Kind::call) waiting[edge.callee].emplace_back(node, &edge);
    }
  }
  for (size_t i = 0; i < found.size(); ++i) {
    for (const auto& [node, edge] : waiting[found[i]]) {
      if (is_live[node] || !is_open(*edge)) continue;
      is_live[node] = true;
      found.push_back(node);
    }
  }
  for (std::vector<Edge>& own : edges_)
    std::erase_if(own, [&](const Edge& edge) { return !is_open(edge); });
  // More than half of the memory was for the schema compiler's tables and for this function's.
  memory_.shrink_to(bytes_ / 2);
}

}  // namespace kbit::grammar
