// Jinja's tests, which follow `is`.
#include <array>

#include "text/jinja/builtins/builtins.h"
#include "text/jinja/values/comparison.h"
#include "text/jinja/values/iteration.h"
#include "text/jinja/values/operators.h"
#include "text/jinja/values/printing.h"
#include "text/jinja/values/unicode.h"

namespace kbit::jinja {
namespace {

template <auto predicate>
Value predicate_test(const Value& self, const Arguments& /*args*/) {
  return std::invoke(predicate, self);
}

template <Operator op>
Value operator_test(const Value& self, const Arguments& args) {
  return apply_operator(op, self, args[0]);
}

template <bool (*is_in_case)(std::string_view)>
Value case_test(const Value& self, const Arguments& /*args*/) {
  return is_in_case(to_str(self).as_view());
}

template <const Builtin* (*find)(std::string_view)>
Value existence_test(const Value& self, const Arguments& /*args*/) {
  return self.is_string() && find(self.as_view()) != nullptr;
}

template <bool truth>
Value truth_test(const Value& self, const Arguments& /*args*/) {
  return self.same_as(truth);
}

template <int remainder>
Value parity_test(const Value& self, const Arguments& /*args*/) {
  return equal(apply_operator(Operator::modulo, self, 2), remainder);
}

Value divisibleby_test(const Value& self, const Arguments& args) {
  return equal(apply_operator(Operator::modulo, self, args[0]), 0);
}

Value sameas_test(const Value& self, const Arguments& args) {
  return self.same_as(args[0]);
}

bool is_defined(const Value& value) {
  return !value.is_undefined();
}

bool is_plain_integer(const Value& value) {
  return value.is_integer() && !value.is_bool();
}

// Jinja's Undefined defines every operation, if only to raise, so it passes the next two tests.
bool is_callable(const Value& value) {
  return value.is_undefined() || dynamic_cast<Callable*>(value.object()) != nullptr;
}

bool has_length_and_items(const Value& value) {
  return value.is_undefined() || value.is_string() || value.is_dict() ||
         (value.is_sequence() && value.as_sequence().indexable());
}

constexpr auto kValueTests = std::to_array<Builtin>({
    {"defined", "", predicate_test<is_defined>},
    {"undefined", "", predicate_test<&Value::is_undefined>},
    {"none", "", predicate_test<&Value::is_none>},
    {"boolean", "", predicate_test<&Value::is_bool>},
    {"true", "", truth_test<true>},
    {"false", "", truth_test<false>},
    {"number", "", predicate_test<&Value::is_number>},
    {"integer", "", predicate_test<is_plain_integer>},
    {"float", "", predicate_test<&Value::is_float>},
    {"string", "", predicate_test<&Value::is_string>},
    {"escaped", "", predicate_test<&Value::is_markup>},
    {"mapping", "", predicate_test<&Value::is_dict>},
    {"iterable", "", predicate_test<is_iterable>},
    {"sequence", "", predicate_test<has_length_and_items>},
    {"callable", "", predicate_test<is_callable>},
    {"even", "", parity_test<0>},
    {"odd", "", parity_test<1>},
    {"divisibleby", "num", divisibleby_test},
    {"lower", "", case_test<is_lower_case>},
    {"upper", "", case_test<is_upper_case>},
    {"filter", "", existence_test<find_filter>},
    {"test", "", existence_test<find_test>},
    {"sameas", "other", sameas_test},
    {"in", "seq", operator_test<Operator::in>},
    {"==", "other", operator_test<Operator::equal>},
    {"eq", "other", operator_test<Operator::equal>},
    {"equalto", "other", operator_test<Operator::equal>},
    {"!=", "other", operator_test<Operator::not_equal>},
    {"ne", "other", operator_test<Operator::not_equal>},
    {"<", "other", operator_test<Operator::less>},
    {"lt", "other", operator_test<Operator::less>},
    {"lessthan", "other", operator_test<Operator::less>},
    {"<=", "other", operator_test<Operator::less_equal>},
    {"le", "other", operator_test<Operator::less_equal>},
    {">", "other", operator_test<Operator::greater>},
    {"gt", "other", operator_test<Operator::greater>},
    {"greaterthan", "other", operator_test<Operator::greater>},
    {">=", "other", operator_test<Operator::greater_equal>},
    {"ge", "other", operator_test<Operator::greater_equal>},
});

}  // namespace

std::span<const Builtin> value_tests() {
  return kValueTests;
}

}  // namespace kbit::jinja
