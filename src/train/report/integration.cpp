#include "train/report/integration.h"

#include <vector>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/os/installation.h"

namespace kbit::train {
namespace {

constexpr const char* kPythonCure = "install Python 3, or name an interpreter in KBIT_PYTHON";

std::vector<std::string> integration_command(std::string_view service) {
  // The first place is the Python package's, and the second that of other installations.
  fs::path script = installation_folder() / "_integrations.py";
  if (!fs::exists(script)) script = installation_folder() / "share/kbit/_integrations.py";
  if (!fs::exists(script)) throw error("{} is missing", script.string()).cure("install kbit again");
  const std::string python = python_path().value_or("python3");
  std::vector<std::string> words{python, script, std::string(service)};
  if (python.find('/') == std::string::npos) words.insert(words.begin(), "/usr/bin/env");
  return words;
}

}  // namespace

Integration::Integration(std::string_view service)
    : child_(integration_command(service), kPythonCure, {"PYTHONSAFEPATH=1"}) {}

void Integration::send(std::string_view method, const Json& arguments) {
  child_.send(Json{{"method", method}, {"arguments", arguments}}.dump(
      -1, ' ', false, Json::error_handler_t::replace));
}

Json Integration::receive(double seconds) {
  if (const std::optional<std::string> line = child_.receive(seconds)) return read_reply(*line);
  require_alive();
  throw error("it gave no answer in {} seconds", seconds)
      .cure("check the connection to its server");
}

void Integration::poll() {
  if (const std::optional<std::string> line = child_.receive(0)) read_reply(*line);
  require_alive();
}

Json Integration::read_reply(const std::string& line) {
  const Json reply = parse_json(line, "the output of Python");
  if (!reply.contains("error")) return reply.contains("result") ? reply["result"] : Json();
  throw Error(reply["error"].get<std::string>(), reply.value("cure", ""));
}

void Integration::require_alive() const {
  constexpr int kNotFound = 127;
  const std::optional<int> status = child_.exit_status();
  if (status == kNotFound) throw Error("Python was not found", kPythonCure);
  if (status) throw error("its Python process ended with status {}", *status);
}

}  // namespace kbit::train
