#include "engine/grammar/answer.h"

#include <algorithm>
#include <array>
#include <optional>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "engine/grammar/json_schema.h"
#include "engine/grammar/token_trie.h"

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
    const Starts starts = after_reasoning();
    const Node start = starts.answer;
    if (!format_.tools.empty()) add_calls(starts);
    if (rules_.content != nullptr && !rules_.must_call) {
      const Rule content = checked("the schema", *rules_.content, false);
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

  Rule checked(const std::string& what, const Json& schema, bool only_objects) {
    return schemas_.emplace_back(what, add_schema(g_, schema, only_objects)).second;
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

  /// The node where the answer starts, and the node after the whitespace that follows reasoning.
  struct Starts {
    Node answer;
    std::optional<Node> trimmed;
  };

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
      thought = g_.literal(padded, format_.spelled(text::kReasoningOpener));
      g_.make_cut(thought);
    }
    const Node ended = g_.new_node();
    g_.one_of(text_until(thought, format_.spelled(text::kReasoningCloser), false), ended,
              std::array<std::string, 3>{"", "\n", "\n\n"});
    g_.link(ended, answer);
    return {answer, allows_text() ? blanks(ended) : g_.literal(ended, " ")};
  }

  void add_calls(const Starts& starts) {
    const text::ToolSyntax& syntax = *format_.syntax;
    const Node start = starts.answer;
    const Node call = g_.new_node();
    const std::string opener = format_.spelled(syntax.opener);
    if (opener.empty()) {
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
    } else {
      const Node opened =
          allows_text() ? text_until(start, opener, true) : g_.literal(start, opener);
      const std::string bracket(syntax.bracket);
      g_.link(g_.literal(opened, bracket), call);
      if (!bracket.empty()) g_.link(g_.literal(opened, " " + bracket), call);
    }

    static const Json kAnything = Json::object();
    const Rule any_object = add_schema(g_, kAnything, true);
    const Node name = g_.literal(call, syntax.before_name);
    const Node written = g_.new_node();
    for (size_t i = 0; i < format_.tools.size(); ++i) {
      const std::string& tool = format_.tools[i];
      const Json* schema = rules_.arguments[i];
      const Rule arguments =
          schema != nullptr ? checked("the schema of " + tool, *schema, true) : any_object;
      const Node named = g_.literal(g_.literal(name, tool), syntax.after_name);
      g_.make_cut(named);
      g_.link(g_.call(named, arguments), written);
    }
    const Node called = g_.literal(written, format_.spelled(syntax.after_arguments));
    g_.link(g_.literal(called, syntax.closer), kEnd);
    if (rules_.may_call_several && !syntax.separator.empty())
      g_.link(g_.literal(called, format_.spelled(syntax.separator)), call);
  }

  const AnswerRules& rules_;
  const text::OutputFormat& format_;
  const text::Tokenizer& tokenizer_;
  Grammar g_;
  std::vector<std::pair<std::string, Rule>> schemas_;
};

}  // namespace

Grammar answer_grammar(const AnswerRules& rules, const text::Tokenizer& tokenizer,
                       Reservation memory) {
  return AnswerGrammarBuilder(rules, tokenizer, std::move(memory)).write();
}

}  // namespace kbit::grammar
