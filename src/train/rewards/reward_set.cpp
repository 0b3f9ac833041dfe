#include "train/rewards/reward_set.h"

#include <algorithm>
#include <cmath>
#include <exception>
#include <set>

#include <fmt/ranges.h>

#include "base/error.h"
#include "base/strings.h"
#include "model/digest.h"
#include "train/rewards/built_in.h"

namespace kbit::train {
namespace {

/// Runs `work`, and names the function in any failure. The original is nested in the new Error.
template <class Work>
auto naming_reward(const std::string& spelling, std::string_view verb, const Work& work) {
  const auto named = [&](std::string_view cause, const std::string& cure) {
    return Error(fmt::format("the reward function '{}' {}: {}", spelling, verb, cause), cure);
  };
  try {
    return work();
  } catch (const Interrupted&) {
    throw;
  } catch (const Error& failure) {
    std::throw_with_nested(named(failure.cause(), failure.cure()));
  } catch (const std::exception& failure) {
    std::throw_with_nested(named(failure.what(), ""));
  }
}

RewardSet::Member custom_member(const RewardFunction& function) {
  RewardSet::Member member;
  static_cast<RewardFunction&>(member) = function;
  member.spelling = function.name;
  // A reward model is named by the last part of its path, as in TRL.
  while (member.name.ends_with('/')) member.name.pop_back();
  member.name.erase(0, member.name.rfind('/') + 1);
  if (member.name.empty() || !member.score) {
    throw error("the reward function '{}' lacks a name or a function", function.name)
        .cure("set both `name` and `score`");
  }
  return member;
}

void add_named_members(std::span<const std::string> spellings, const MetricOptions& options,
                       std::vector<RewardSet::Member>& members) {
  if (!(options.reward_timeout >= 0))
    throw error("--reward-timeout is {}", options.reward_timeout).cure("set it to 0 or more");
  for (const std::string& spelling : spellings) {
    const auto own = std::ranges::find(options.custom_functions, spelling, &RewardFunction::name);
    if (own != options.custom_functions.end()) {
      members.push_back(custom_member(*own));
      continue;
    }
    members.push_back(naming_reward(spelling, "cannot be used", [&] {
      return built_in_reward(spelling, options.reward_timeout);
    }));
    members.back().spelling = spelling;
  }
}

void check_reward_output(const RewardOutput& output, size_t inputs) {
  if (output.rewards.size() != inputs) {
    throw error("it gave {} for {}", counted(std::ssize(output.rewards), "reward"),
                counted(static_cast<std::int64_t>(inputs), "completion"))
        .cure("give one for each");
  }
  for (size_t i = 0; i < inputs; ++i) {
    if (std::isfinite(output.rewards[i].value_or(0))) continue;
    throw error("it gave {} for completion {} of {}", *output.rewards[i], i + 1, inputs)
        .cure("give a finite number, or None (null) where it does not apply");
  }
  for (const auto& [name, values] : output.extras) {
    if (values.size() == inputs) continue;
    throw error("its extra column {} has {} for {}", name, counted(std::ssize(values), "value"),
                counted(static_cast<std::int64_t>(inputs), "completion"))
        .cure("give one for each");
  }
}

}  // namespace

RewardSet::RewardSet(std::vector<Member> members, std::vector<double> weights)
    : members_(std::move(members)), weights_(std::move(weights)) {
  if (weights_.empty()) weights_.assign(members_.size(), 1);
  std::set<std::string> taken;
  for (Member& member : members_) {
    const std::string stem = member.name;
    for (int i = 2; !taken.insert(member.name).second; ++i)
      member.name = fmt::format("{}_{}", stem, i);
  }
}

RewardSet RewardSet::for_training(const RewardOptions& options,
                                  std::vector<RewardFunction> models) {
  std::vector<Member> members(models.size());
  std::ranges::transform(models, members.begin(), custom_member);
  add_named_members(options.reward_funcs, options, members);
  if (members.empty()) {
    throw error("there is no reward to learn from")
        .cure("give --reward-funcs, such as last_number or 'exec:python3 reward.py'");
  }
  const std::vector<double>& given = options.reward_weights;
  if (!given.empty() && given.size() != members.size()) {
    throw error("--reward-weights has {} for {}", counted(std::ssize(given), "weight"),
                counted(std::ssize(members), "reward function"))
        .cure("give one for each");
  }
  if (!std::ranges::all_of(given, [](double weight) { return std::isfinite(weight); }))
    throw error("--reward-weights is {}", fmt::join(given, " ")).cure("give finite numbers");
  return {std::move(members), given};
}

RewardSet RewardSet::for_metrics(const MetricOptions& options) {
  std::vector<Member> members;
  add_named_members(options.metric, options, members);
  return {std::move(members), {}};
}

std::vector<std::string> RewardSet::names() const {
  std::vector<std::string> all(members_.size());
  std::ranges::transform(members_, all.begin(), &Member::name);
  return all;
}

std::string RewardSet::fingerprint() const {
  std::vector<std::string> parts = names();
  for (size_t i = 0; i < parts.size(); ++i) {
    const std::string& definition = members_[i].definition;
    if (!definition.empty())
      parts[i] += fmt::format(" ({:016x})", mixed_with(0, std::as_bytes(std::span(definition))));
    parts[i] += fmt::format(" with weight {}", weights_[i]);
  }
  return fmt::format("{}", fmt::join(parts, ", "));
}

void RewardSet::require_columns(std::span<const std::string> columns) const {
  const auto missing = [&](const Member& member, std::string_view needed) {
    return error(
               "the reward function '{}' needs the column {}, but beside the prompt the data has "
               "{}",
               member.spelling, needed,
               columns.empty() ? "none" : fmt::format("only {}", fmt::join(columns, ", ")))
        .cure("add or rename that column");
  };
  for (const Member& member : members_) {
    if (member.needs_reference && !has_reference_column(columns))
      throw missing(member, "answer or solution");
    for (const std::string& column : member.columns) {
      if (std::ranges::count(columns, column) == 0) throw missing(member, column);
    }
  }
}

RewardTable RewardSet::score(const RewardBatch& batch) const {
  RewardTable table;
  table.totals.resize(batch.inputs.size());
  for (size_t f = 0; f < members_.size(); ++f) {
    RewardOutput output = naming_reward(members_[f].spelling, "failed", [&] {
      RewardOutput given = members_[f].score(batch);
      check_reward_output(given, batch.inputs.size());
      return given;
    });
    for (size_t i = 0; i < batch.inputs.size(); ++i) {
      if (const std::optional<double> reward = output.rewards[i])
        table.totals[i] = table.totals[i].value_or(0) + weights_[f] * *reward;
    }
    table.rewards.push_back(std::move(output.rewards));
    table.metrics.insert(table.metrics.end(), output.metrics.begin(), output.metrics.end());
    table.extras.insert(table.extras.end(), output.extras.begin(), output.extras.end());
  }
  return table;
}

void RewardSet::finish() const {
  for (const Member& member : members_) {
    if (member.finish) naming_reward(member.spelling, "failed", member.finish);
  }
}

}  // namespace kbit::train
