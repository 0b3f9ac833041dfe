#include "train/report/methods.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "base/error.h"

namespace kbit::train {
namespace {

const std::vector<MethodReport>& method_reports() {
  using Unit = LeadMetric::Unit;
  constexpr LeadMetric kLoss{"loss", "loss"};
  constexpr LeadMetric kTokenAccuracy{"mean_token_accuracy", "token accuracy", Unit::fraction,
                                      true};
  constexpr LeadMetric kRewardAccuracy{"rewards/accuracies", "reward accuracy", Unit::fraction,
                                       true};
  constexpr LeadMetric kRewardMargin{"rewards/margins", "margin", Unit::number, true};
  constexpr LeadMetric kReward{"reward", "reward", Unit::number, true};
  constexpr LeadMetric kLength{"completions/mean_length", "length", Unit::tokens};
  constexpr LeadMetric kKl{"kl", "KL"};
  constexpr LeadMetric kAccuracy{"accuracy", "accuracy", Unit::fraction, true};
  constexpr LeadMetric kMargin{"margin", "margin", Unit::number, true};
  constexpr std::string_view kGenerates = "text-generation";
  constexpr std::string_view kClassifies = "text-classification";
  // The loss of a policy gradient says little, since its advantages sum to zero.
  static const std::vector<MethodReport> all{
      {"sft", "SFT", "", "sft", kGenerates, {kLoss, kTokenAccuracy}, kLoss},
      {"dpo",
       "DPO",
       "2305.18290",
       "dpo",
       kGenerates,
       {kRewardAccuracy, kLoss, kRewardMargin},
       kLoss},
      {"kto", "KTO", "2402.01306", "kto", kGenerates, {kLoss, kRewardMargin, kKl}, kLoss},
      {"grpo", "GRPO", "2402.03300", "grpo", kGenerates, {kReward, kLength, kKl}, kReward},
      {"rloo", "RLOO", "2402.14740", "rloo", kGenerates, {kReward, kLength, kKl}, kReward},
      {"distill",
       "on-policy distillation",
       "2306.13649",
       "distillation",
       kGenerates,
       {kLoss, kLength},
       kLoss},
      {"classify",
       "sequence classification",
       "",
       "classifier",
       kClassifies,
       {kLoss, kAccuracy},
       kLoss},
      {"reward",
       "reward modeling",
       "",
       "reward-trainer",
       kClassifies,
       {kAccuracy, kLoss, kMargin},
       kLoss},
  };
  return all;
}

}  // namespace

std::string LeadMetric::format(double value) const {
  if (unit == Unit::fraction) return fmt::format("{:.1f}%", 100 * value);
  if (unit == Unit::tokens) return fmt::format("{:.1f}", value);
  return std::abs(value) < 1e6 ? fmt::format("{:.4f}", value) : fmt::format("{:.3e}", value);
}

const MethodReport& method_report(std::string_view method) {
  const std::vector<MethodReport>& all = method_reports();
  const auto found = std::ranges::find(all, method, &MethodReport::name);
  if (found == all.end()) throw error("there is no training method '{}'", method);
  return *found;
}

const MethodReport& method_of_log(std::span<const LogEntry> history) {
  // Each metric is logged by its method, and by none further down. RLOO's leads are GRPO's.
  constexpr std::array<std::pair<std::string_view, std::string_view>, 6> kSigns{
      {{"reward", "grpo"},
       {"rewards/accuracies", "dpo"},
       {"rewards/margins", "kto"},
       {"completions/mean_length", "distill"},
       {"margin", "reward"},
       {"accuracy", "classify"}}};
  for (const auto& [metric, method] : kSigns) {
    if (has_metric(history, metric)) return method_report(method);
  }
  return method_report("sft");
}

bool has_metric(std::span<const LogEntry> history, std::string_view name) {
  return std::ranges::any_of(history,
                             [&](const LogEntry& entry) { return entry.metric(name).has_value(); });
}

const LogEntry* best_evaluation(std::span<const LogEntry> history, const LeadMetric& lead) {
  const LogEntry* best = nullptr;
  double best_value = 0;
  for (const LogEntry& entry : history) {
    const double value = entry.metric(lead.name).value_or(std::nan(""));
    if (!entry.eval_loss || !std::isfinite(value)) continue;
    if (best != nullptr && !lead.is_better(value, best_value)) continue;
    best = &entry;
    best_value = value;
  }
  return best;
}

}  // namespace kbit::train
