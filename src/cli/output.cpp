#include "cli/output.h"

#include <cerrno>

#include <nlohmann/json.hpp>
#include <unistd.h>

#include "base/error.h"
#include "base/interrupt.h"

namespace kbit::cli {

void print(std::string_view text) {
  while (!text.empty()) {
    const ssize_t count = write(STDOUT_FILENO, text.data(), text.size());
    if (count >= 0) {
      text.remove_prefix(static_cast<size_t>(count));
    } else if (errno == EPIPE) {
      throw OutputClosed();
    } else if (errno != EINTR) {
      throw system_error("cannot write to standard output");
    }
    if (!text.empty()) check_interrupt();
  }
}

void print_json(const Json& result) {
  print(result.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n");
}

std::string printable_lines(std::string_view text, std::string_view indent) {
  std::string lines;
  for (size_t end = 0; (end = text.find_first_of("\n\t")) != std::string_view::npos;) {
    lines += printable(text.substr(0, end)) + text[end];
    if (text[end] == '\n') lines += indent;
    text.remove_prefix(end + 1);
  }
  return lines + printable(text);
}

std::string describe_briefly(const ModelInfo& info) {
  const auto parameters = static_cast<double>(info.parameters);
  const std::string size = parameters >= 999.5e6 ? fmt::format("{:.3g}B", parameters / 1e9)
                                                 : fmt::format("{:.3g}M", parameters / 1e6);
  const std::string encoder = info.encoder == "plain" ? "" : " (" + info.encoder + ")";
  return fmt::format("{} {}, {}{} ({}){}", info.family, size,
                     info.quant == "none" ? "" : info.quant + encoder + " from ", info.dtype,
                     info.dtype_reason,
                     info.adapter.empty() ? "" : ", with the adapter " + info.adapter);
}

Json describe_as_json(const ModelInfo& info) {
  return {
      {"family", info.family},
      {"parameters", info.parameters},
      {"adapter", info.adapter.empty() ? Json() : Json(info.adapter)},
      {"adapter_parameters", info.adapter_parameters},
      {"quant", info.quant},
      {"double_quant", info.double_quant},
      {"encoder", info.encoder},
      {"dtype", info.dtype},
      {"dtype_reason", info.dtype_reason},
      {"compute_dtype", info.compute_dtype},
      {"memory_bytes", info.memory_bytes},
      {"offloaded_bytes", info.offloaded_bytes},
      {"gpu_layers", info.gpu_layers},
      {"n_cpu_moe", info.n_cpu_moe},
      {"context", info.context},
      {"device", info.device},
      {"isa", info.isa},
      {"threads", info.threads},
      {"tensor_parallel_size", info.tensor_parallel_size},
      {"data_parallel_size", info.data_parallel_size},
  };
}

std::string describe_push(const std::string& url) {
  return url.empty() ? "" : fmt::format("pushed it to {}\n", printable(url));
}

Json hub_url_as_json(const std::string& url) {
  return url.empty() ? Json() : Json(url);
}

Json describe_as_json(const Metrics& metrics) {
  Json object = Json::object();
  for (const auto& [name, value] : metrics) object[name] = value;
  return object;
}

Json describe_as_json(const std::vector<Figure>& figures) {
  const auto fields_of = [](const Estimate& mean) {
    return Json{{"value", mean.value}, {"low", mean.low}, {"high", mean.high}, {"rows", mean.rows}};
  };
  Json json = Json::object();
  for (const Figure& figure : figures) {
    Json& fields = json[figure.name] = fields_of(figure);
    if (!figure.difference) continue;
    fields["difference"] = fields_of(*figure.difference);
    fields["difference"]["verdict"] = figure.difference->verdict;
  }
  return json;
}

Json describe_as_json(const HostMemory& memory) {
  if (memory.total == 0) return {};
  return {{"weights", memory.weights},
          {"activations", memory.activations},
          {"total", memory.total},
          {"budget", memory.budget.value},
          {"budget_reason", memory.budget.reason},
          {"fits", memory.fits()}};
}

std::string describe_briefly(const HostMemory& memory) {
  return fmt::format(
      "{} (weights {}{}), which {} {} ({})", format_bytes(memory.total),
      format_bytes(memory.weights),
      memory.activations != 0 ? ", activations " + format_bytes(memory.activations) : "",
      memory.total <= memory.budget.value ? "fits in" : "does not fit in",
      format_bytes(memory.budget.value), memory.budget.reason);
}

Json describe_as_json(const TrainingMemory& memory) {
  return {
      {"program", memory.program},
      {"weights", memory.weights},
      {"adapter", memory.adapter},
      {"optimizer", memory.optimizer},
      {"activations", memory.activations},
      {"rollouts", memory.rollouts},
      {"teacher", memory.teacher},
      {"total", memory.total},
      {"budget", memory.budget.value},
      {"fits", memory.fits()},
      {"pass_tokens", memory.pass_tokens},
      {"recomputed_layers", memory.recomputed_layers},
      {"host", describe_as_json(memory.host)},
  };
}

}  // namespace kbit::cli
