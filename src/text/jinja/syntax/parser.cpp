#include "text/jinja/syntax/parser.h"

#include <algorithm>
#include <array>
#include <set>

#include "text/jinja/located_error.h"
#include "text/jinja/syntax/expression_parser.h"

namespace kbit::jinja {
namespace {

class Parser {
 public:
  explicit Parser(std::string_view source) : tokens_(tokenize(source)) {}

  Program run() {
    try {
      return {.body = {statements_until({}, 1)}};
    } catch (const Error& failure) {
      throw at_line(tokens_.line(), failure);
    }
  }

 private:
  using Node = decltype(Statement::node);

  /// Stops before the name of a tag in `closers`, of which the last is the one that must come.
  Statements statements_until(std::initializer_list<std::string_view> closers, int opened) {
    const TokenStream::Level level(tokens_);
    Statements statements;
    while (!tokens_.at(Token::Kind::end)) {
      const int line = tokens_.line();
      if (tokens_.at(Token::Kind::text)) {
        statements.push_back({line, Output{{.line = line, .value = Text(tokens_.next().text)}}});
        continue;
      }
      if (tokens_.take("{{")) {
        statements.push_back({line, Output{parse_.expressions()}});
      } else {
        tokens_.expect("{%");
        if (std::ranges::any_of(closers, [&](std::string_view name) { return tokens_.at(name); })) {
          return statements;
        }
        statements.push_back({line, statement()});
      }
      tokens_.expect_tag_end();
    }
    if (closers.size() > 0) {
      tokens_.reject(fmt::format("'{}' for the block at line {}", std::rbegin(closers)[0], opened));
    }
    return statements;
  }

  Statements body_until(std::initializer_list<std::string_view> closers) {
    const int opened = tokens_.line();
    tokens_.take(":");
    tokens_.expect_tag_end();
    return statements_until(closers, opened);
  }

  Block block_until(std::string_view closer) {
    Block block{body_until({closer})};
    tokens_.expect(closer);
    return block;
  }

  /// A block that runs as a function, and so cannot leave a loop around it.
  Block function_until(std::string_view closer) {
    const bool was_in_loop = std::exchange(in_loop_, false);
    Block block = block_until(closer);
    in_loop_ = was_in_loop;
    return block;
  }

  Node statement() {
    constexpr std::array<std::string_view, 6> kUnsupported = {"autoescape", "block",  "extends",
                                                              "from",       "import", "include"};
    const std::string& tag = tokens_.expect_name();
    if (tag == "if") return if_statement();
    if (tag == "for") return for_statement();
    if (tag == "set") return set_statement();
    if (tag == "macro") return macro_statement();
    if (tag == "call") return call_statement();
    if (tag == "with") return with_statement();
    if (tag == "filter") return capture(std::nullopt, parse_.filter(captured_body()), "endfilter");
    if (tag == "print") return Output{parse_.expression()};
    if (tag == "generation") return Generation{function_until("endgeneration")};
    if (tag == "break" || tag == "continue") {
      if (!in_loop_) throw error("'{}' is outside of a loop", tag);
      return tag == "break" ? Flow::leave_loop : Flow::next_item;
    }
    if (std::ranges::count(kUnsupported, tag) > 0) {
      throw error("the tag '{}' is not supported", tag).cure("use a template without it");
    }
    if (tag.starts_with("end") || tag == "else" || tag == "elif") {
      throw error("'{}' does not belong to the innermost open block", tag);
    }
    throw error("there is no tag '{}'", tag);
  }

  If if_statement() {
    If node;
    do {
      Expression condition = parse_.unconditional_expressions();
      node.branches.push_back({std::move(condition), body_until({"elif", "else", "endif"})});
    } while (tokens_.take("elif"));
    if (tokens_.take("else")) node.otherwise = body_until({"endif"});
    tokens_.expect("endif");
    return node;
  }

  For for_statement() {
    For node{.target = parse_.target(false)};
    tokens_.expect("in");
    node.items = parse_.unconditional_expressions();
    if (tokens_.take("if")) node.condition = parse_.expression();
    node.recursive = tokens_.take("recursive");
    const bool was_in_loop = std::exchange(in_loop_, true);
    node.body.statements = body_until({"else", "endfor"});
    in_loop_ = was_in_loop && !node.recursive;
    if (tokens_.take("else")) node.otherwise.statements = body_until({"endfor"});
    in_loop_ = was_in_loop;
    tokens_.expect("endfor");
    return node;
  }

  Node set_statement() {
    Expression target = parse_.target(true);
    if (tokens_.take("=")) return Set{std::move(target), parse_.expressions()};
    return capture(std::move(target), captured_body(), "endset");
  }

  Expression captured_body() const {
    return {
        .kind = Expression::Kind::variable, .line = tokens_.line(), .value = Text(Capture::kBody)};
  }

  Capture capture(std::optional<Expression> target, Expression result, std::string_view closer) {
    while (tokens_.take("|")) result = parse_.filter(std::move(result));
    return {.target = std::move(target), .result = std::move(result), .body = block_until(closer)};
  }

  With with_statement() {
    With node;
    while (!tokens_.at(Token::Kind::tag_end)) {
      if (!node.bindings.empty()) tokens_.expect(",");
      Expression target = parse_.target(false);
      tokens_.expect("=");
      node.bindings.push_back({std::move(target), parse_.expression()});
    }
    node.body = block_until("endwith");
    return node;
  }

  std::vector<MacroDefinition::Parameter> parameters() {
    std::vector<MacroDefinition::Parameter> list;
    std::set<std::string> names;
    tokens_.expect("(");
    while (!tokens_.take(")")) {
      if (!list.empty()) tokens_.expect(",");
      MacroDefinition::Parameter parameter{.name = tokens_.expect_name()};
      if (!names.insert(parameter.name).second) {
        throw error("there are two parameters named '{}'", parameter.name);
      }
      if (tokens_.take("=")) {
        parameter.fallback = parse_.expression();
      } else if (!list.empty() && list.back().fallback) {
        throw error("the parameter '{}' needs a default, as the one before has", parameter.name);
      }
      list.push_back(std::move(parameter));
    }
    return list;
  }

  MacroDefinition macro_statement() {
    return {.name = tokens_.expect_name(),
            .parameters = parameters(),
            .body = function_until("endmacro")};
  }

  CallBlock call_statement() {
    CallBlock node{.caller = {.name = "caller"}};
    if (tokens_.at("(")) node.caller.parameters = parameters();
    node.call = parse_.expression();
    if (node.call.kind != Expression::Kind::call) throw error("'call' needs a call of a macro");
    node.caller.body = function_until("endcall");
    return node;
  }

  TokenStream tokens_;
  ExpressionParser parse_{tokens_};
  bool in_loop_ = false;
};

}  // namespace

Program parse(std::string_view source) {
  return Parser(source).run();
}

}  // namespace kbit::jinja
