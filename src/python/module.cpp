#include <algorithm>
#include <array>
#include <system_error>

#include "base/message.h"
#include "kbit/runtime.h"
#include "options/keyword_spelling.h"
#include "options/option.h"
#include "python/bindings.h"

namespace kbit::python {
namespace {

void raise_in_python(const char* type, std::string_view message) {
  const nb::object text =
      nb::bytes(message.data(), message.size()).attr("decode")("utf-8", "replace");
  PyErr_SetObject(nb::module_::import_("kbit.errors").attr(type).ptr(), text.ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const options::UnknownOption& mistake) {
    raise_in_python("KeywordError", mistake.what());
  } catch (const Error& failure) {
    raise_in_python("Error", failure.what());
  } catch (const std::system_error& failure) {
    raise_in_python("Error", failure.what());
  }
}

/// `kind` is a LogLevel, or "status".
void show_in_python(std::string_view kind, std::string_view text) {
  const nb::gil_scoped_acquire locked;
  try {
    nb::module_::import_("kbit._log").attr("show")(kind, nb::bytes(text.data(), text.size()));
  } catch (nb::python_error& failure) {
    // Ctrl-C may arrive during that Python code, and must not be lost.
    if (failure.matches(PyExc_KeyboardInterrupt)) return PyErr_SetInterrupt();
    failure.discard_as_unraisable("showing a message of kbit's");
  }
}

constexpr std::array<std::string_view, 4> kLevels{"debug", "info", "warning", "error"};

/// Chooses where messages go, and whether a status line can be redrawn there.
void route_log(bool to_python, bool redraws) {
  LogHandler handler;
  if (to_python) {
    handler.message = [](LogLevel level, std::string_view text) {
      show_in_python(kLevels[static_cast<size_t>(level)], text);
    };
  }
  if (redraws) handler.status = [](std::string_view line) { show_in_python("status", line); };
  set_log_handler(std::move(handler));
}

void choose_log_level(std::string_view name) {
  const auto* found = std::ranges::find(kLevels, name);
  if (found == kLevels.end())
    throw Error("the log level is '" + std::string(name) + "'", "choose info, warning or error");
  set_log_level(static_cast<LogLevel>(found - kLevels.begin()));
}

}  // namespace
}  // namespace kbit::python

NB_MODULE(_native, module) {     // NOLINT(performance-unnecessary-value-param)
  using namespace kbit::python;  // NOLINT(google-build-using-namespace)
  // A model may outlive the interpreter's last garbage collection.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  kbit::option_speller = kbit::options::spell_as_keywords;
  module.attr("version") = kbit::version();
  module.def("set_installation", kbit::set_installation);
  module.def("route_log", route_log);
  module.def("set_log_level", choose_log_level);
  bind_model(module);
  bind_commands(module);
  bind_functional(module);
  bind_rewards(module);
}
