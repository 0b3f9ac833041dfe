#include "text/jinja/syntax/resolver.h"

#include <algorithm>
#include <set>

#include "text/jinja/builtins/builtins.h"
#include "text/jinja/located_error.h"

namespace kbit::jinja {
namespace {

/// Walks the statements of one block. A variable is local to the block if its first use there is an
/// unconditional assignment, and no enclosing block mentions it. So nested blocks are resolved only
/// after this one is complete.
class BlockResolver {
 public:
  explicit BlockResolver(BlockResolver* outer) : outer_(outer) {}

  void run(Block& block) {
    visit(block.statements);
    block.unset = std::move(unset_);
    for (Statement* const statement : deferred_) {
      std::visit([&](auto& node) { enter(node); }, statement->node);
    }
  }

 private:
  using Kind = Expression::Kind;

  void visit(Statements& statements) {
    for (Statement& statement : statements) {
      std::visit([&](auto& node) { visit(node); }, statement.node);
      deferred_.push_back(&statement);
    }
  }

  // `visit` records the reads and writes of a statement in this block.
  void visit(const Output& node) { read(node.value); }
  void visit(const For& node) { read(node.items); }
  void visit(const MacroDefinition& node) { write(node.name); }
  void visit(const CallBlock& node) { read(node.call); }
  void visit(const Generation& /*node*/) {}
  void visit(Flow /*node*/) {}

  void visit(If& node) {
    const bool was_conditional = std::exchange(conditional_, true);
    for (If::Branch& branch : node.branches) {
      read(branch.condition);
      visit(branch.body);
    }
    visit(node.otherwise);
    conditional_ = was_conditional;
  }

  void visit(const Set& node) {
    read(node.value);
    write(node.target);
  }

  void visit(const Capture& node) {
    read(node.result);
    if (node.target) write(*node.target);
  }

  void visit(const With& node) {
    for (const Set& binding : node.bindings) read(binding.value);
  }

  // `enter` resolves the blocks that are nested in a statement.
  void enter(const auto& /*node*/) {}
  void enter(Capture& node) { BlockResolver(this).run(node.body); }
  void enter(Generation& node) { BlockResolver(this).run(node.body); }
  void enter(CallBlock& node) { enter(node.caller); }

  void enter(For& node) {
    BlockResolver body(this);
    body.declare(node.target);
    if (node.condition) BlockResolver(&body).read(*node.condition);
    body.mentioned_.insert("loop");
    body.run(node.body);
    BlockResolver(this).run(node.otherwise);
  }

  void enter(With& node) {
    BlockResolver body(this);
    for (const Set& binding : node.bindings) body.declare(binding.target);
    body.run(node.body);
  }

  void enter(MacroDefinition& node) {
    BlockResolver body(this);
    for (const auto& parameter : node.parameters) body.mentioned_.insert(parameter.name);
    for (const auto& parameter : node.parameters) {
      if (parameter.fallback) body.read(*parameter.fallback);
    }
    body.run(node.body);
    const auto takes = [&](std::string_view name) {
      return body.special_reads_.contains(name) &&
             std::ranges::count(node.parameters, name, &MacroDefinition::Parameter::name) == 0;
    };
    node.takes_varargs = takes("varargs");
    node.takes_kwargs = takes("kwargs");
    node.takes_caller = takes("caller");
  }

  void read(const Expression& expression) {
    const bool was_conditional =
        std::exchange(conditional_, conditional_ || expression.kind == Kind::conditional);
    if (expression.kind == Kind::variable) read_variable(expression.name());
    if (!conditional_) require_builtin(expression);
    for (const Expression& operand : expression.operands) read(operand);
    conditional_ = was_conditional;
  }

  void read_variable(std::string_view name) {
    mentioned_.insert(name);
    if (name != "varargs" && name != "kwargs" && name != "caller") return;
    for (BlockResolver* block = this; block != nullptr; block = block->outer_) {
      block->special_reads_.insert(name);
    }
  }

  static void require_builtin(const Expression& expression) {
    try {
      if (expression.kind == Kind::filter) filter_named(expression.name());
      if (expression.kind == Kind::test) test_named(expression.name());
    } catch (const Error& failure) {
      throw at_line(expression.line, failure);
    }
  }

  void declare(const Expression& target) {
    if (target.kind == Kind::variable) mentioned_.insert(target.name());
    for (const Expression& part : target.operands) declare(part);
  }

  void write(const Expression& target) {
    if (target.kind == Kind::variable) {
      write(target.name());
    } else if (target.kind == Kind::attribute) {
      read(target);
    } else {
      for (const Expression& part : target.operands) write(part);
    }
  }

  void write(std::string_view name) {
    if (!conditional_ && !mentions(name)) unset_.emplace_back(name);
    mentioned_.insert(name);
  }

  bool mentions(std::string_view name) const {
    return mentioned_.contains(name) || (outer_ != nullptr && outer_->mentions(name));
  }

  BlockResolver* outer_;
  bool conditional_ = false;
  std::set<std::string_view> mentioned_;
  /// Which of a macro's implicit parameters are read, here or further in.
  std::set<std::string_view> special_reads_;
  std::vector<std::string> unset_;
  std::vector<Statement*> deferred_;
};

}  // namespace

void resolve(Program& program) {
  BlockResolver(nullptr).run(program.body);
}

}  // namespace kbit::jinja
