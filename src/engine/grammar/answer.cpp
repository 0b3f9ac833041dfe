#include "engine/grammar/answer.h"

#include <algorithm>
#include <array>
#include <initializer_list>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "engine/grammar/json_schema.h"
#include "engine/grammar/token_trie.h"
#include "text/output/call_pattern.h"

namespace kbit::grammar {
namespace {

using text::kSpecialMark;

/// Builds the grammar of an answer. Each point where the output parser decides that reasoning or a
/// tool call has begun is a cut, so the two always agree on what each part of the answer is.
class AnswerGrammarBuilder {
 public:
  AnswerGrammarBuilder(const AnswerRules& rules, const text::Tokenizer& tokenizer,
                       Reservation memory)
      : rules_(rules), format_(rules.format), tokenizer_(tokenizer), g_(std::move(memory)) {}

  Grammar write() {
    const Starts starts = format_.has_channels() ? add_messages() : after_reasoning();
    const Node start = starts.answer;
    if (!format_.tools.empty()) add_calls(starts);
    if (rules_.content != nullptr && !rules_.must_call) {
      const Rule content = checked("the schema", add_schema(g_, *rules_.content));
      // Tokenizers that put a space before every text make the model want one.
      const Node padded = g_.literal(start, " ");
      g_.link(start, padded);
      g_.link(g_.call(padded, content), kEnd);
    }
    g_.prune();
    for (const auto& [what, rule] : schemas_) {
      if (!g_.edges(rule.start).empty()) continue;
      throw error("{} allows no value that kbit can write", what)
          .cure("look for keywords that contradict, or bounds of more than 18 digits");
    }
    return std::move(g_);
  }

 private:
  static constexpr Node kEnd = 1;

  /// Notes that `rule` must match something.
  Rule checked(const std::string& what, Rule rule) {
    return schemas_.emplace_back(what, rule).second;
  }

  /// Adds edges from `from` to `to` for every text byte that is not in the sorted list `taken`.
  void add_other_bytes(Node from, Node to, const std::vector<int>& taken) {
    int next = 0;
    for (const int byte : taken) {
      g_.bytes(from, to, next, std::min(byte, kSpecialMark) - 1);
      next = byte + 1;
    }
    g_.bytes(from, to, next, kSpecialMark - 1);
  }

  /// Matches any text up to the first `marker`, whose first byte must not recur in it. Returns the
  /// node after the marker. With `may_end`, the answer may end without a marker.
  Node text_until(Node from, const std::string& marker, bool may_end) {
    const Node text = g_.new_node();
    g_.link(from, text);
    const int first = static_cast<unsigned char>(marker[0]);
    if (first == kSpecialMark) {
      add_other_bytes(text, text, {});
      if (may_end) g_.link(text, kEnd);
      return g_.literal(text, marker);
    }
    Node at = text;
    Node begun = -1;
    for (const char& byte : marker) {
      const Node next = g_.literal(at, {&byte, 1});
      const int own = static_cast<unsigned char>(byte);
      if (at == text) begun = next;
      if (at != text) g_.bytes(at, begun, first, first);
      add_other_bytes(at, text, {std::min(first, own), std::max(first, own)});
      if (may_end) g_.link(at, kEnd);
      at = next;
    }
    return at;
  }

  /// Matches any whitespace, and returns the node after it.
  Node blanks(Node from) {
    const Node after = g_.new_node();
    g_.link(from, after);
    for (const char blank : text::kBlanks) g_.bytes(after, after, blank, blank);
    return after;
  }

  bool allows_text() const { return !rules_.must_call && rules_.content == nullptr; }

  struct Starts {
    Node answer;
    /// With tags, the node after the whitespace that follows reasoning.
    std::optional<Node> trimmed;
    /// With channels, the node before a message's opener.
    std::optional<Node> message;
  };

  /// Adds the messages of a syntax with channels, except for calls and structured output.
  Starts add_messages() {
    const text::ReasoningSyntax& syntax = *format_.reasoning_syntax;
    const Node message = Grammar::root().start;
    const auto add_text = [&](Node from, bool may_end) {
      const Node closed = text_until(from, format_.spelled(syntax.closer), may_end);
      g_.link(g_.literal(closed, format_.spelled(syntax.next_message)), message);
    };
    add_text(g_.literal(message, format_.spelled(syntax.opener)), false);
    const Node answer = g_.new_node();
    for (const std::string_view opener : syntax.answer_openers)
      g_.link(g_.literal(message, format_.spelled(opener)), answer);
    if (allows_text() && (format_.tools.empty() || format_.syntax->opener.empty())) {
      add_text(answer, true);
      if (!syntax.preamble_opener.empty())
        g_.link(g_.literal(message, format_.spelled(syntax.preamble_opener)), answer);
    }
    return {.answer = answer, .message = message};
  }

  Starts after_reasoning() {
    using enum text::Reasoning;
    const Node start = Grammar::root().start;
    if (format_.reasoning == none) return {start};
    const Node answer = g_.new_node();
    Node thought = start;
    if (format_.reasoning == possible) {
      g_.link(start, answer);
      const Node padded = allows_text() ? blanks(start) : g_.literal(start, "\n");
      g_.link(start, padded);
      thought = g_.literal(padded, format_.spelled(format_.reasoning_syntax->opener));
      g_.make_cut(thought);
    }
    const Node ended = g_.new_node();
    g_.one_of(text_until(thought, format_.spelled(format_.reasoning_syntax->closer), false), ended,
              std::array<std::string, 3>{"", "\n", "\n\n"});
    g_.link(ended, answer);
    return {answer, allows_text() ? blanks(ended) : g_.literal(ended, " ")};
  }

  /// Matches a pattern that has no name in it, and returns the node after it.
  Node add_pattern(Node from, std::string_view pattern) {
    const std::string spelled = format_.spelled(pattern);
    for (std::string_view rest = spelled; !rest.empty();) {
      size_t used = 1;
      if (rest.starts_with(text::kBlanksPlaceholder)) {
        const Node after = g_.new_node();
        for (size_t i = 0; i < text::kMaxPatternBlanks; ++i) {
          g_.link(from, after);
          from = add_byte_in(from, {"\t\n", "\r\r", "  "});
        }
        g_.link(std::exchange(from, after), after);
      } else if (rest.starts_with(text::kIdPlaceholder)) {
        for (size_t i = 0; i < text::kShortCallIdLength; ++i)
          from = add_byte_in(from, {"09", "AZ", "az"});
        used = text::kIdPlaceholder.size();
      } else {
        from = g_.literal(from, rest.substr(0, 1));
      }
      rest.remove_prefix(used);
    }
    return from;
  }

  /// Each of `ranges` holds its first and its last byte.
  Node add_byte_in(Node from, std::initializer_list<std::string_view> ranges) {
    const Node to = g_.new_node();
    for (const std::string_view range : ranges) g_.bytes(from, to, range[0], range[1]);
    return to;
  }

  /// Matches `head` with the name of each tool, and leads to that tool's node in `named`.
  void add_head(Node call, std::string_view head, const std::vector<Node>& named) {
    const size_t first = head.find(text::kNamePlaceholder);
    const auto [start, is_new] = before_names_.try_emplace(head.substr(0, first));
    if (is_new) start->second = add_pattern(call, start->first);

    // The text after each occurrence of the name is a rule, which all tools share.
    std::vector<Rule> parts;
    for (size_t at = first; at != std::string_view::npos;) {
      const size_t begin = at + text::kNamePlaceholder.size();
      at = head.find(text::kNamePlaceholder, begin);
      const std::string_view part = head.substr(begin, std::min(at, head.size()) - begin);
      const size_t fixed = part.find_last_not_of(text::kBlanksPlaceholder) + 1;
      const Rule rule = parts.emplace_back(g_.new_rule());
      const Node decided = add_pattern(rule.start, part.substr(0, fixed));
      if (at == std::string_view::npos && format_.syntax->opener.empty()) g_.make_cut(decided);
      g_.link(add_pattern(decided, part.substr(fixed)), rule.end());
    }
    for (size_t i = 0; i < named.size(); ++i) {
      const std::string& tool = format_.tools[i];
      Node node = start->second;
      for (const char& byte : tool) {
        const auto [child, is_first] = name_trie_.try_emplace({node, byte});
        if (is_first) child->second = g_.literal(node, {&byte, 1});
        node = child->second;
      }
      node = g_.call(node, parts[0]);
      for (const Rule part : std::span(parts).subspan(1))
        node = g_.call(g_.literal(node, tool), part);
      g_.link(node, named[i]);
    }
  }

  /// Returns the node where the first call's head starts, and adds any text that may replace it.
  Node before_calls(const Starts& starts) {
    const text::ToolSyntax& syntax = *format_.syntax;
    const Node start = starts.answer;
    const Node call = g_.new_node();
    if (!syntax.opener.empty()) {
      const std::string opener = format_.spelled(syntax.opener);
      const Node padded = g_.literal(start, "\n");
      g_.link(start, padded);
      const Node opened =
          allows_text() ? text_until(start, opener, true) : g_.literal(padded, opener);
      g_.link(add_pattern(opened, syntax.bracket), call);
    } else if (starts.message) {
      g_.link(*starts.message, call);
    } else {
      g_.link(start, call);
      if (starts.trimmed) g_.link(*starts.trimmed, call);
      const std::optional<TokenId> tag = tokenizer_.id_of(syntax.optional_token);
      if (tag && tokenizer_.is_special(*tag))
        g_.link(g_.literal(start, spelling_in_grammar(tokenizer_, *tag)), call);
      if (allows_text()) {
        const Node text = g_.new_node();
        g_.link(start, text);
        add_other_bytes(text, text, {});
        g_.link(text, kEnd);
      }
    }
    return call;
  }

  void add_calls(const Starts& starts) {
    static const Json kAnything = Json::object();
    const text::ToolSyntax& syntax = *format_.syntax;
    Notation notation(g_, format_.spelled_arguments());
    const Rule any_object = add_arguments(notation, kAnything);
    const Node written = g_.new_node();
    std::vector<Node> named;
    for (size_t i = 0; i < format_.tools.size(); ++i) {
      const Json* schema = rules_.arguments[i];
      const Rule arguments = schema != nullptr ? checked("the schema of " + format_.tools[i],
                                                         add_arguments(notation, *schema))
                                               : any_object;
      g_.link(g_.call(named.emplace_back(g_.new_node()), arguments), written);
    }
    const Node call = before_calls(starts);
    for (const std::string_view head : syntax.heads) add_head(call, head, named);
    const Node called = add_pattern(written, syntax.tail);
    g_.link(add_pattern(called, syntax.closer), kEnd);
    if (rules_.may_call_several && !syntax.separator.empty())
      g_.link(add_pattern(called, syntax.separator), call);
  }

  const AnswerRules& rules_;
  const text::OutputFormat& format_;
  const text::Tokenizer& tokenizer_;
  Grammar g_;
  std::vector<std::pair<std::string, Rule>> schemas_;
  /// Heads that start alike share their nodes, up to the end of the name.
  std::map<std::string_view, Node> before_names_;
  std::map<std::pair<Node, char>, Node> name_trie_;
};

}  // namespace

Grammar answer_grammar(const AnswerRules& rules, const text::Tokenizer& tokenizer,
                       Reservation memory) {
  return AnswerGrammarBuilder(rules, tokenizer, std::move(memory)).write();
}

}  // namespace kbit::grammar
