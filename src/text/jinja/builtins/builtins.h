// Filters, tests, methods and global functions. To add one, add a row to its table.
#pragma once

#include <span>
#include <string_view>

#include "text/jinja/values/value.h"

namespace kbit::jinja {

struct Builtin {
  std::string_view name;
  /// The signature, as in Python: "old, new, count=-1". A default is none, true, false, a number or
  /// a quoted string without a comma. The body finds each parameter at its position, however it was
  /// passed. With "*", the body gets the arguments unchanged.
  std::string_view parameters;
  /// `self` is the subject of a filter or test, or the owner of a method.
  Value (*body)(const Value& self, const Arguments& args);

  Value operator()(const Value& self, const Arguments& arguments) const;
};

/// Puts `arguments` in the order of `parameters`, and fills in defaults.
Arguments bind_arguments(std::string_view function, std::string_view parameters,
                         const Arguments& arguments);

/// The `find_` functions return null for an unknown name.
const Builtin* find_filter(std::string_view name);
const Builtin* find_test(std::string_view name);
const Builtin* find_method(const Value& self, std::string_view name);
/// The `_named` functions throw for an unknown name.
const Builtin& filter_named(std::string_view name);
const Builtin& test_named(std::string_view name);

Value call_method(const Builtin& method, const Value& self, const Arguments& arguments);
/// Whether Python has this method, but the sandbox forbids it.
bool is_mutating_method(const Value& self, std::string_view name);

// Each table is in the file of its name, except the last two, in container_methods.cpp.
std::span<const Builtin> value_filters();
std::span<const Builtin> text_filters();
std::span<const Builtin> sequence_filters();
std::span<const Builtin> value_tests();
std::span<const Builtin> global_functions();
std::span<const Builtin> string_methods();
std::span<const Builtin> sequence_methods();
std::span<const Builtin> dict_methods();

}  // namespace kbit::jinja
