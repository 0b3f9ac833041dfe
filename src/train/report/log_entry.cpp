#include "train/report/log_entry.h"

#include <algorithm>
#include <cmath>

#include <nlohmann/json.hpp>

namespace kbit {

std::optional<double> LogEntry::metric(std::string_view name) const {
  if (name == "loss") return eval_loss.value_or(loss);
  const auto found = std::ranges::find(metrics, name, &Metric::name);
  return found != metrics.end() ? std::optional(found->value) : std::nullopt;
}

Metrics LogEntry::values() const {
  Metrics all =
      eval_loss
          ? Metrics{{"eval_loss", *eval_loss}}
          : Metrics{{"loss", loss}, {"grad_norm", grad_norm}, {"learning_rate", learning_rate}};
  for (const auto& [name, value] : metrics) {
    if (!train::is_entry_field(name)) all.push_back({eval_loss ? "eval_" + name : name, value});
  }
  return all;
}

}  // namespace kbit

namespace kbit::train {
namespace {

/// JSON stores a value that is not finite as null.
double logged_number(const Json& value) {
  return value.is_null() ? std::nan("") : value.get<double>();
}

}  // namespace

bool is_entry_field(std::string_view name) {
  return name == "step" || name == "epoch" || name == "loss" || name == "eval_loss" ||
         name == "grad_norm" || name == "learning_rate";
}

Json entry_as_json(const LogEntry& entry) {
  Json json{{"step", entry.step}, {"epoch", entry.epoch}};
  for (const auto& [name, value] : entry.values()) json[name] = value;
  return json;
}

LogEntry entry_from_json(const Json& json) {
  LogEntry entry{.step = json.at("step"), .epoch = json.at("epoch")};
  if (json.contains("eval_loss")) {
    entry.eval_loss = logged_number(json["eval_loss"]);
  } else {
    entry.loss = json.at("loss");
    entry.grad_norm = json.at("grad_norm");
    entry.learning_rate = json.at("learning_rate");
  }
  const std::string_view prefix = entry.eval_loss ? "eval_" : "";
  for (const auto& [name, value] : json.items()) {
    if (is_entry_field(name) || !name.starts_with(prefix)) continue;
    if (value.is_number() || value.is_null())
      entry.metrics.push_back({name.substr(prefix.size()), logged_number(value)});
  }
  return entry;
}

Metrics tagged_values(const LogEntry& entry) {
  Metrics values = entry.values();
  for (Metric& value : values)
    value.name = entry.eval_loss ? "eval/" + value.name.substr(5) : "train/" + value.name;
  if (!entry.eval_loss) values.push_back({"train/epoch", entry.epoch});
  return values;
}

Metrics last_values(std::span<const LogEntry> history, std::int64_t step) {
  Metrics values;
  for (const bool held_out : {false, true}) {
    const LogEntry* entry = entry_at(history, held_out, step);
    if (entry == nullptr) continue;
    for (Metric& value : entry->values()) values.push_back(std::move(value));
  }
  return values;
}

const LogEntry* entry_at(std::span<const LogEntry> history, bool held_out, std::int64_t step) {
  const LogEntry* found = nullptr;
  for (const LogEntry& entry : history) {
    if (entry.eval_loss.has_value() == held_out && (found == nullptr || entry.step <= step))
      found = &entry;
  }
  return found;
}

}  // namespace kbit::train
