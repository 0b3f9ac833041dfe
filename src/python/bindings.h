// The extension module `kbit._native`. It takes keywords as dicts and gives results as dicts, and
// the package in python/kbit gives them their names and types.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

namespace kbit::python {

namespace nb = nanobind;

void bind_model(nb::module_& module);
void bind_commands(nb::module_& module);
void bind_functional(nb::module_& module);
void bind_rewards(nb::module_& module);

}  // namespace kbit::python
