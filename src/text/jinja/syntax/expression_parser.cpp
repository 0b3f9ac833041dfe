#include "text/jinja/syntax/expression_parser.h"

#include <algorithm>

#include "base/error.h"
#include "text/jinja/values/numbers.h"

namespace kbit::jinja {
namespace {

void attach(Expression& parent, Expression operand) {
  constexpr int kMaxHeight = 400;
  if (operand.height == kMaxHeight) {
    throw error("an expression is more than {} operations deep", kMaxHeight);
  }
  parent.height = std::max(parent.height, operand.height + 1);
  parent.operands.push_back(std::move(operand));
}

Expression with_operand(Expression parent, Expression operand) {
  attach(parent, std::move(operand));
  return parent;
}

}  // namespace

Expression ExpressionParser::node(Kind kind, Value value) const {
  return {.kind = kind, .line = tokens_.line(), .value = std::move(value)};
}

template <class Element>
Expression ExpressionParser::tuple_of(const Element& element) {
  Expression first = element();
  if (!tokens_.at(",")) return first;
  Expression tuple = with_operand(node(Kind::tuple), std::move(first));
  while (tokens_.take(",") && !tokens_.at(Token::Kind::tag_end) && !tokens_.at(")")) {
    attach(tuple, element());
  }
  return tuple;
}

Expression ExpressionParser::expressions() {
  return tuple_of([&] { return expression(); });
}

Expression ExpressionParser::unconditional_expressions() {
  return tuple_of([&] { return disjunction(); });
}

Expression ExpressionParser::target(bool allows_attributes) {
  const TokenStream::Level level(tokens_);
  return tuple_of([&] {
    if (tokens_.take("(")) {
      Expression inner = target(false);
      tokens_.expect(")");
      return inner;
    }
    Expression variable = word();
    if (variable.kind != Kind::variable) throw error("a constant cannot be assigned to");
    if (!allows_attributes || !tokens_.take(".")) return variable;
    return with_operand(node(Kind::attribute, Text(tokens_.expect_name())), std::move(variable));
  });
}

Expression ExpressionParser::expression() {
  const TokenStream::Level level(tokens_);
  Expression result = disjunction();
  while (tokens_.take("if")) {
    result = with_operand(node(Kind::conditional), std::move(result));
    attach(result, disjunction());
    if (tokens_.take("else")) attach(result, expression());
  }
  return result;
}

Expression ExpressionParser::logical(Kind kind, std::string_view word, Rule operand) {
  Expression result = (this->*operand)();
  while (tokens_.take(word)) {
    result = with_operand(node(kind), std::move(result));
    attach(result, (this->*operand)());
  }
  return result;
}

Expression ExpressionParser::binary(std::initializer_list<Operator> operators, Rule operand) {
  Expression result = (this->*operand)();
  while (const std::optional<Operator> op = take_operator(operators)) {
    result = with_operand(node(Kind::binary), std::move(result));
    result.operators = {*op};
    attach(result, (this->*operand)());
  }
  return result;
}

std::optional<Operator> ExpressionParser::take_operator(std::initializer_list<Operator> operators) {
  for (const Operator op : operators) {
    if (op == Operator::not_in ? tokens_.at("in", 1) && tokens_.take("not") && tokens_.take("in")
                               : tokens_.take(spelling_of(op))) {
      return op;
    }
  }
  return std::nullopt;
}

Expression ExpressionParser::disjunction() {
  return logical(Kind::logical_or, "or", &ExpressionParser::conjunction);
}

Expression ExpressionParser::conjunction() {
  return logical(Kind::logical_and, "and", &ExpressionParser::negation);
}

Expression ExpressionParser::negation() {
  if (!tokens_.take("not")) return comparison();
  const TokenStream::Level level(tokens_);
  return with_operand(node(Kind::logical_not), negation());
}

Expression ExpressionParser::comparison() {
  using enum Operator;
  Expression chain = node(Kind::comparison);
  Expression last = sum();
  while (const std::optional<Operator> op = take_operator(
             {equal, not_equal, less, less_equal, greater, greater_equal, in, not_in})) {
    chain.operators.push_back(*op);
    attach(chain, std::exchange(last, sum()));
  }
  if (chain.operators.empty()) return last;
  return with_operand(std::move(chain), std::move(last));
}

Expression ExpressionParser::sum() {
  return binary({Operator::add, Operator::subtract}, &ExpressionParser::concatenation);
}

Expression ExpressionParser::concatenation() {
  return binary({Operator::concatenate}, &ExpressionParser::product);
}

Expression ExpressionParser::product() {
  return binary({Operator::multiply, Operator::divide, Operator::floor_divide, Operator::modulo},
                &ExpressionParser::power);
}

// Unlike Python's, this groups from the left, and binds less tightly than a sign.
Expression ExpressionParser::power() {
  return binary({Operator::power}, &ExpressionParser::filtered);
}

Expression ExpressionParser::filtered() {
  Expression result = signed_operand();
  while (true) {
    if (tokens_.take("|")) {
      result = filter(std::move(result));
    } else if (tokens_.take("is")) {
      result = test(std::move(result));
    } else if (tokens_.at("(")) {
      result = with_operand(node(Kind::call), std::move(result));
      add_arguments(result);
    } else {
      return result;
    }
  }
}

Expression ExpressionParser::signed_operand() {
  if (!tokens_.at("-") && !tokens_.at("+")) return postfix(primary());
  const TokenStream::Level level(tokens_);
  Expression sign = node(tokens_.next().text == "-" ? Kind::negate : Kind::affirm);
  return with_operand(std::move(sign), signed_operand());
}

Expression ExpressionParser::primary() {
  if (tokens_.at(Token::Kind::name)) return word();
  if (tokens_.at(Token::Kind::integer) || tokens_.at(Token::Kind::real)) return number();
  if (tokens_.at(Token::Kind::string)) {
    Expression literal = node(Kind::literal);
    Text text;
    while (tokens_.at(Token::Kind::string)) text.append(tokens_.next().text);
    literal.value = std::move(text);
    return literal;
  }
  if (tokens_.take("[")) return collection(Kind::list, "]");
  if (tokens_.take("{")) return collection(Kind::dict, "}");
  if (!tokens_.take("(")) tokens_.reject("an expression");
  Expression inner = tokens_.at(")") ? node(Kind::tuple) : expressions();
  tokens_.expect(")");
  return inner;
}

Expression ExpressionParser::word() {
  Expression result = node(Kind::literal);
  const std::string& name = tokens_.expect_name();
  if (name == "true" || name == "True") {
    result.value = true;
  } else if (name == "false" || name == "False") {
    result.value = false;
  } else if (name != "none" && name != "None") {
    result.kind = Kind::variable;
    result.value = Text(name);
  }
  return result;
}

Expression ExpressionParser::number() {
  const Token& token = tokens_.peek();
  Expression literal = node(Kind::literal);
  if (token.kind == Token::Kind::real) {
    literal.value = parse_float(token.text).value();
  } else if (const std::optional<Integer> integer = parse_integer(token.text, 0)) {
    literal.value = *integer;
  } else {
    tokens_.reject("a number");
  }
  tokens_.next();
  return literal;
}

Expression ExpressionParser::collection(Kind kind, std::string_view closer) {
  Expression result = node(kind);
  while (!tokens_.at(closer)) {
    attach(result, expression());
    if (kind == Kind::dict) {
      tokens_.expect(":");
      attach(result, expression());
    }
    if (!tokens_.take(",")) break;
  }
  tokens_.expect(closer);
  return result;
}

Expression ExpressionParser::postfix(Expression subject) {
  while (true) {
    if (tokens_.take(".")) {
      subject = member(std::move(subject));
    } else if (tokens_.take("[")) {
      subject = subscript(std::move(subject));
      tokens_.expect("]");
    } else if (tokens_.at("(")) {
      subject = with_operand(node(Kind::call), std::move(subject));
      add_arguments(subject);
    } else {
      return subject;
    }
  }
}

Expression ExpressionParser::member(Expression subject) {
  if (!tokens_.at(Token::Kind::integer)) {
    return with_operand(node(Kind::attribute, Text(tokens_.expect_name())), std::move(subject));
  }
  Expression item = with_operand(node(Kind::item), std::move(subject));
  attach(item, number());
  return item;
}

Expression ExpressionParser::subscript(Expression subject) {
  Expression result = with_operand(node(Kind::item), std::move(subject));
  attach(result, tokens_.at(":") ? node(Kind::literal) : expressions());
  if (!tokens_.at(":")) return result;
  result.kind = Kind::slice;
  for (int part = 0; part < 2; ++part) {
    const bool given = tokens_.take(":") && !tokens_.at(":") && !tokens_.at("]");
    attach(result, given ? expression() : node(Kind::literal));
  }
  return result;
}

Expression ExpressionParser::filter(Expression subject) {
  Expression result = with_operand(node(Kind::filter), std::move(subject));
  result.value = Text(tokens_.expect_name());
  if (tokens_.at("(")) add_arguments(result);
  return result;
}

Expression ExpressionParser::test(Expression subject) {
  const bool negated = tokens_.take("not");
  Expression result = with_operand(node(Kind::test), std::move(subject));
  result.value = Text(tokens_.expect_name());
  // One argument may come without parentheses: `is divisibleby 3`.
  const bool word_follows = tokens_.at(Token::Kind::name) && !tokens_.at("else") &&
                            !tokens_.at("or") && !tokens_.at("and") && !tokens_.at("if");
  if (tokens_.at("(")) {
    add_arguments(result);
  } else if (word_follows || tokens_.at(Token::Kind::string) || tokens_.at(Token::Kind::integer) ||
             tokens_.at(Token::Kind::real) || tokens_.at("[") || tokens_.at("{")) {
    attach(result, postfix(primary()));
  }
  if (negated) result = with_operand(node(Kind::logical_not), std::move(result));
  return result;
}

void ExpressionParser::add_arguments(Expression& call) {
  tokens_.expect("(");
  bool named = false;
  while (!tokens_.at(")")) {
    std::optional<Expression> wrapper;
    if (tokens_.take("*")) {
      wrapper = node(Kind::spread);
    } else if (tokens_.take("**")) {
      wrapper = node(Kind::spread_keywords);
    } else if (tokens_.at("=", 1)) {
      wrapper = node(Kind::keyword, Text(tokens_.expect_name()));
      tokens_.next();
    } else if (named) {
      throw error("an argument without a name follows one with a name");
    }
    named = named || (wrapper && wrapper->kind != Kind::spread);
    attach(call, wrapper ? with_operand(std::move(*wrapper), expression()) : expression());
    if (!tokens_.take(",")) break;
  }
  tokens_.expect(")");
}

}  // namespace kbit::jinja
