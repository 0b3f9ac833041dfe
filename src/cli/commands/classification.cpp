#include "cli/commands/classification.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <vector>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/classification_json.h"
#include "cli/output.h"

namespace kbit::cli {
namespace {

Classification classify_arguments(Model& model, const options::RunArguments& arguments,
                                  const std::string& text, bool raw) {
  if (raw) return model.classify({&text, 1}, /*raw=*/true).front();
  Conversation conversation;
  if (arguments.system) conversation.add("system", *arguments.system);
  conversation.add("user", text);
  if (arguments.response) conversation.add("assistant", *arguments.response);
  return model.classify({&conversation, 1}).front();
}

/// A line for each label, the highest first. A single score stands alone.
std::string ranked_labels(const Classification& result, const ModelInfo& model) {
  if (result.probabilities.empty() && result.logits.size() == 1)
    return fmt::format("{:.4f}\n", result.logits[0]);
  std::vector<size_t> order(result.logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return result.logits[i]; });
  std::string lines;
  for (const size_t i : order) {
    lines += result.probabilities.empty() ? fmt::format("{:8.4f}", result.logits[i])
                                          : fmt::format("{:5.1f}%", 100 * result.probabilities[i]);
    lines += fmt::format("  {}\n", printable(model.labels[i]));
  }
  return lines;
}

}  // namespace

void print_classification(Model& model, const options::RunArguments& arguments,
                          const std::string& text, bool raw) {
  const Classification result = classify_arguments(model, arguments, text, raw);
  if (!arguments.json) return print(ranked_labels(result, model.info()));
  Json report = describe_as_json(result, model.info());
  report["model"] = describe_as_json(model.info());
  print_json(report);
}

}  // namespace kbit::cli
