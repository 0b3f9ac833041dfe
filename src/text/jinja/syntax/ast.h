// A parsed template.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "text/jinja/values/operators.h"
#include "text/jinja/values/value.h"

namespace kbit::jinja {

struct Expression {
  /// The comment on each kind lists its operands.
  enum class Kind : std::uint8_t {
    literal,
    variable,
    list,             // items
    tuple,            // items
    dict,             // key, value, key, value...
    attribute,        // object
    item,             // object, key
    slice,            // object, start, stop, step
    call,             // callee, arguments
    filter,           // subject, arguments
    test,             // subject, arguments
    keyword,          // the argument after `name=`
    spread,           // the argument after `*`
    spread_keywords,  // the argument after `**`
    negate,           // number
    affirm,           // number
    logical_not,      // operand
    logical_and,      // left, right
    logical_or,       // left, right
    binary,           // left, right
    comparison,       // one more than there are operators
    conditional,      // if true, condition, and perhaps if false
  };

  Kind kind = Kind::literal;
  int line = 0;
  /// The height of this subtree. It is bounded, because everything that walks the tree recurses.
  int height = 1;
  /// A literal's value, or the name of a variable, attribute, filter, test or keyword.
  Value value;
  std::vector<Operator> operators;
  std::vector<Expression> operands;

  std::string_view name() const { return value.as_view(); }
};

struct Statement;
using Statements = std::vector<Statement>;

/// Statements with a scope of their own.
struct Block {
  Statements statements;
  /// Variables that are undefined until the block sets them, even if the caller gave them.
  std::vector<std::string> unset;
};

/// Text between tags is the output of a literal.
struct Output {
  Expression value;
};

struct If {
  struct Branch {
    Expression condition;
    Statements body;
  };

  std::vector<Branch> branches;
  Statements otherwise;
};

struct For {
  Expression target;
  Expression items;
  std::optional<Expression> condition;
  bool recursive = false;
  Block body;
  Block otherwise;
};

/// The target is a variable, an attribute of a namespace, or a tuple of targets.
struct Set {
  Expression target;
  Expression value;
};

/// A `set` block, or without a target a `filter` block.
struct Capture {
  /// The variable through which `result` reads what the body wrote. No template can spell it.
  static constexpr std::string_view kBody = "<body>";

  std::optional<Expression> target;
  Expression result;
  Block body;
};

struct With {
  std::vector<Set> bindings;
  Block body;
};

struct MacroDefinition {
  struct Parameter {
    std::string name;
    std::optional<Expression> fallback;
  };

  std::string name;
  std::vector<Parameter> parameters;
  Block body;
  /// A macro accepts these only if its body reads them.
  bool takes_varargs = false;
  bool takes_kwargs = false;
  bool takes_caller = false;
};

struct CallBlock {
  Expression call;
  MacroDefinition caller;
};

struct Generation {
  Block body;
};

/// How a statement ends. As a statement: `break` or `continue`.
enum class Flow : std::uint8_t { onward, leave_loop, next_item };

struct Statement {
  int line = 0;
  std::variant<Output, If, For, Set, Capture, With, MacroDefinition, CallBlock, Generation, Flow>
      node;
};

struct Program {
  Block body;
};

}  // namespace kbit::jinja
