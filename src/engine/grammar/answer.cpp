#include "engine/grammar/answer.h"

#include <algorithm>
#include <array>
#include <initializer_list>
#include <map>
#include <optional>
#include <set>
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
    if (rules_.content && !rules_.must_call) {
      if (!format_.tools.empty() && rules_.content.schema() == nullptr) {
        throw error("an answer that follows a choice or a regex cannot be told from a tool call")
            .cure("leave out the tools, or use a JSON Schema");
      }
      g_.call(start, kEnd, checked("the schema", add_constraint(g_, rules_.content)));
    }
    finish_grammar(g_);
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

  /// Matches any text, and returns the node at which it may go on or end.
  Node any_text(Node from) {
    const Node text = g_.new_node();
    g_.link(from, text);
    g_.bytes(text, text, 0, kSpecialMark - 1);
    return text;
  }

  /// Matches a pattern that ends in fixed text. Text that goes on beside it ends at its first
  /// match.
  Node add_marker(Node from, std::string_view pattern) {
    const Node after = add_pattern(from, pattern);
    g_.make_cut(after);
    return after;
  }

  /// Matches any whitespace, and returns the node after it.
  Node blanks(Node from) {
    const Node after = g_.new_node();
    g_.link(from, after);
    for (const char blank : text::kBlanks) g_.bytes(after, after, blank, blank);
    return after;
  }

  bool allows_text() const { return !rules_.must_call && !rules_.content; }

  struct Starts {
    Node answer;
    /// With tags, the node after the whitespace that follows reasoning.
    std::optional<Node> trimmed;
    /// With channels, the node before a message's opener.
    std::optional<Node> message;
    /// With tags, the node within the text of the reasoning.
    std::optional<Node> thought;
  };

  /// Adds the messages of a syntax with channels, except for calls and structured output.
  Starts add_messages() {
    const text::ReasoningSyntax& syntax = *format_.reasoning_syntax;
    const Node message = Grammar::root().start;
    const auto add_text = [&](Node from, bool may_end) {
      const Node text = any_text(from);
      if (may_end) g_.link(text, kEnd);
      const Node closed = add_marker(text, syntax.closer);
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
      thought = add_marker(padded, format_.reasoning_syntax->opener);
    }
    thought = any_text(thought);
    const Node ended = g_.new_node();
    g_.one_of(add_marker(thought, format_.reasoning_syntax->closer), ended,
              std::array<std::string, 3>{"", "\n", "\n\n"});
    g_.link(ended, answer);
    return {.answer = answer,
            .trimmed = allows_text() ? blanks(ended) : g_.literal(ended, " "),
            .thought = thought};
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

  /// Matches `head` with the name of each tool, and leads to that tool's arguments.
  void add_head(Node from, std::string_view head) {
    const std::string_view lead = text::before_name(head);
    const auto [start, is_new] = before_names_.try_emplace(lead);
    if (is_new) start->second = g_.new_node();
    if (leads_.emplace(from, lead).second) g_.link(add_pattern(from, lead), start->second);
    if (!heads_.insert(head).second) return;
    const text::ToolSyntax& syntax = *format_.syntax;
    const bool begins_call =
        syntax.opener.empty() || std::ranges::count(syntax.variants.unopened_heads, head) > 0;

    // The text after each occurrence of the name is a rule, which all tools share.
    std::vector<Rule> parts;
    for (size_t at = lead.size(); at != std::string_view::npos;) {
      const size_t begin = at + text::kNamePlaceholder.size();
      at = head.find(text::kNamePlaceholder, begin);
      const std::string_view part = head.substr(begin, std::min(at, head.size()) - begin);
      const size_t fixed = part.find_last_not_of(text::kBlanksPlaceholder) + 1;
      const Rule rule = parts.emplace_back(g_.new_rule());
      const Node decided = add_pattern(rule.start, part.substr(0, fixed));
      if (at == std::string_view::npos && begins_call) g_.make_cut(decided);
      g_.link(add_pattern(decided, part.substr(fixed)), rule.end());
    }
    for (size_t i = 0; i < arguments_.size(); ++i) {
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
      g_.link(node, arguments_[i]);
    }
  }

  /// Adds text, which a call or the end of the answer may follow, and returns the node within it.
  Node add_text_before_calls(Node from) {
    const text::ToolSyntax& syntax = *format_.syntax;
    const Node text = any_text(from);
    g_.link(text, kEnd);
    if (!syntax.opener.empty())
      g_.link(add_pattern(add_marker(text, syntax.opener), syntax.bracket), call_);
    if (!syntax.variants.unopened_heads_follow_text) return text;
    for (const std::string_view head : syntax.variants.unopened_heads) add_head(text, head);
    add_optional_token(text);
    add_late_named_calls(text);
    return text;
  }

  /// The text goes on beside such a call up to the end of its name, and so constrains nothing.
  void add_late_named_calls(Node from) {
    const text::CallVariants& variants = format_.syntax->variants;
    if (variants.nameless_heads.empty() || format_.non_strict_tools.empty()) return;
    const Node opened = g_.new_node();
    for (const std::string_view head : variants.nameless_heads)
      g_.link(add_pattern(from, head), opened);
    const std::string_view lead = text::before_name(variants.late_name);
    const Node named = g_.new_node();
    g_.one_of(add_pattern(g_.call(opened, any_object_), lead), named, format_.non_strict_tools);
    const std::string_view rest =
        variants.late_name.substr(lead.size() + text::kNamePlaceholder.size());
    g_.link(add_marker(named, rest), after_arguments_);
  }

  void add_optional_token(Node from) {
    const std::optional<TokenId> tag = tokenizer_.id_of(format_.syntax->optional_token);
    if (tag && tokenizer_.is_special(*tag))
      g_.link(g_.literal(from, spelling_in_grammar(tokenizer_, *tag)), call_);
  }

  /// Adds the ways from the start of the answer to the first call, and any text that may replace
  /// it.
  void before_calls(const Starts& starts) {
    const text::ToolSyntax& syntax = *format_.syntax;
    if (syntax.opener.empty() && starts.message) return g_.link(*starts.message, call_);
    const Node start = g_.new_node();
    g_.link(starts.answer, start);
    if (starts.trimmed && (allows_text() || syntax.opener.empty())) g_.link(*starts.trimmed, start);
    if (allows_text()) {
      add_text_before_calls(starts.answer);
      for (const std::string_view head : syntax.variants.unopened_heads) add_head(start, head);
    }
    if (syntax.opener.empty()) {
      g_.link(start, call_);
      add_optional_token(starts.answer);
    } else if (!allows_text()) {
      const Node padded = g_.literal(start, "\n");
      g_.link(start, padded);
      g_.link(add_pattern(add_pattern(padded, syntax.opener), syntax.bracket), call_);
    }
  }

  /// A call ends reasoning as soon as only the tool's name can come next.
  void add_calls_within(Node thought) {
    const text::ToolSyntax& syntax = *format_.syntax;
    const Node opened = add_pattern(add_pattern(thought, syntax.opener), syntax.bracket);
    for (const std::string_view head : syntax.all_heads()) {
      const std::string_view lead = text::before_name(head);
      // A forced call has no variants, so it goes on in the chat template's spelling.
      const Node names =
          before_names_.at(rules_.must_call ? text::before_name(syntax.heads[0]) : lead);
      g_.link(add_marker(opened, lead), names);
    }
  }

  /// Adds what may follow the arguments of a call.
  void add_tails() {
    static const text::CallVariants kNone;
    const text::ToolSyntax& syntax = *format_.syntax;
    const text::CallVariants& variants = rules_.must_call ? kNone : syntax.variants;
    const Node called = g_.new_node();
    g_.link(add_pattern(after_arguments_, syntax.tail), called);
    for (const std::string_view tail : variants.tails)
      g_.link(add_pattern(after_arguments_, tail), called);
    const Node closed = add_pattern(called, syntax.closer);
    g_.link(closed, kEnd);
    if (!rules_.must_call) g_.link(called, kEnd);
    if (!rules_.may_call_several) return;

    if (!syntax.separator.empty()) g_.link(add_pattern(called, syntax.separator), call_);
    for (const std::string_view separator : variants.separators)
      g_.link(add_pattern(called, separator), call_);
    if (!variants.text_may_follow || !allows_text() || format_.has_channels()) return;
    const Node text = add_text_before_calls(closed);
    if (format_.calls_may_end_reasoning())
      g_.link(add_pattern(text, format_.reasoning_syntax->closer), text);
  }

  void add_calls(const Starts& starts) {
    static const Json kAnything = Json::object();
    const text::ToolSyntax& syntax = *format_.syntax;
    Notation notation(g_, format_.spelled_arguments());
    any_object_ = add_arguments(notation, kAnything);
    after_arguments_ = g_.new_node();
    for (size_t i = 0; i < format_.tools.size(); ++i) {
      const Json* schema = rules_.arguments[i];
      const Rule arguments = schema != nullptr ? checked("the schema of " + format_.tools[i],
                                                         add_arguments(notation, *schema))
                                               : any_object_;
      g_.link(g_.call(arguments_.emplace_back(g_.new_node()), arguments), after_arguments_);
    }
    call_ = g_.new_node();
    for (const std::string_view head : rules_.must_call ? syntax.heads : syntax.all_heads())
      add_head(call_, head);
    before_calls(starts);
    if (starts.thought && format_.calls_may_end_reasoning()) add_calls_within(*starts.thought);
    add_tails();
  }

  const AnswerRules& rules_;
  const text::OutputFormat& format_;
  const text::Tokenizer& tokenizer_;
  Grammar g_;
  std::vector<std::pair<std::string, Rule>> schemas_;
  /// The node before the head of a call, and for each tool the node before its arguments.
  Node call_ = 0;
  std::vector<Node> arguments_;
  Node after_arguments_ = 0;
  Rule any_object_{};
  /// The heads that were added, and the nodes from which the text before a name was.
  std::set<std::string_view> heads_;
  std::set<std::pair<Node, std::string_view>> leads_;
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
