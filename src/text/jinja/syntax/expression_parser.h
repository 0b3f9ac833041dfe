// Parses what stands inside tags, with Jinja's precedences.
#pragma once

#include <initializer_list>

#include "text/jinja/syntax/ast.h"
#include "text/jinja/syntax/token_stream.h"

namespace kbit::jinja {

class ExpressionParser {
 public:
  explicit ExpressionParser(TokenStream& tokens) : tokens_(tokens) {}

  Expression expression();
  /// One expression, or a tuple of several without parentheses.
  Expression expressions();
  /// Parses like `expressions`, but stops at an `if`.
  Expression unconditional_expressions();
  /// Parses an assignment target. `set` also allows `namespace.attribute`.
  Expression target(bool allows_attributes);
  /// A filter's name and arguments, applied to `subject`.
  Expression filter(Expression subject);

 private:
  using Kind = Expression::Kind;
  using Rule = Expression (ExpressionParser::*)();

  template <class Element>
  Expression tuple_of(const Element& element);
  Expression logical(Kind kind, std::string_view word, Rule operand);
  Expression binary(std::initializer_list<Operator> operators, Rule operand);
  std::optional<Operator> take_operator(std::initializer_list<Operator> operators);

  // One function per precedence level, from the loosest to the tightest.
  Expression disjunction();
  Expression conjunction();
  Expression negation();
  Expression comparison();
  Expression sum();
  Expression concatenation();
  Expression product();
  Expression power();
  Expression filtered();
  Expression signed_operand();
  Expression primary();

  Expression word();
  Expression number();
  Expression collection(Kind kind, std::string_view closer);
  Expression postfix(Expression subject);
  Expression member(Expression subject);
  Expression subscript(Expression subject);
  Expression test(Expression subject);
  void add_arguments(Expression& call);
  Expression node(Kind kind, Value value = {}) const;

  TokenStream& tokens_;
};

}  // namespace kbit::jinja
