#include "train/rewards/built_in.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "base/json_numbers.h"
#include "base/strings.h"
#include "engine/grammar/schema/validator.h"
#include "text/tokenizer/pattern.h"
#include "train/rewards/child_reward.h"
#include "train/rewards/text_match.h"

namespace kbit::train {
namespace {

using Reward = std::optional<double>;
using RewardMember = RewardSet::Member;

constexpr std::array kReferenceColumns{"answer", "solution"};

/// Returns null if the row has no reference answer.
Json reference_value(const RewardInput& input) {
  const Json columns = parse_json_as_spelled(input.columns_json, "a row's columns");
  for (const char* name : kReferenceColumns) {
    if (columns.contains(name) && !columns[name].is_null()) return columns[name];
  }
  return nullptr;
}

std::string cell_as_text(const Json& cell) {
  return cell.is_string() ? cell.get<std::string>() : dump_json(cell);
}

/// Returns a form in which the order of keys and the spelling of numbers do not matter.
std::optional<nlohmann::json> parse_answer_json(std::string_view text) {
  try {
    return nlohmann::json(comparable(parse_json_as_spelled(text, "an answer")));
  } catch (const Error&) {
    return {};
  }
}

/// Makes a function that scores each input alone, on a completion that is valid UTF-8.
RewardMember reward_of_each(std::function<Reward(std::string_view, const RewardInput&)> score) {
  RewardMember member;
  member.score = [of = std::move(score)](const RewardBatch& batch) {
    RewardOutput output;
    for (const RewardInput& input : batch.inputs)
      output.rewards.push_back(of(as_valid_utf8(input.completion), input));
    return output;
  };
  return member;
}

/// A list of references counts with the best of them, as in SQuAD.
RewardMember reward_by_reference(Reward (*compare)(std::string_view, std::string_view)) {
  RewardMember member =
      reward_of_each([compare](std::string_view completion, const RewardInput& input) {
        const Json references = reference_value(input);
        Reward best;
        // Iterating over null gives nothing, and over any other plain value that value.
        for (const Json& one : references.is_object() ? Json::array({references}) : references) {
          if (one.is_null()) continue;
          best = std::max(best, compare(final_answer(completion), final_answer(cell_as_text(one))));
        }
        return best;
      });
  member.needs_reference = true;
  return member;
}

RewardMember exact_match_reward(const std::string& /*argument*/) {
  return reward_by_reference(
      [](std::string_view answer, std::string_view right) { return Reward(answer == right); });
}

RewardMember normalized_match_reward(const std::string& /*argument*/) {
  return reward_by_reference([](std::string_view answer, std::string_view right) {
    return Reward(normalized_words(answer) == normalized_words(right));
  });
}

RewardMember f1_reward(const std::string& /*argument*/) {
  return reward_by_reference([](std::string_view answer, std::string_view right) {
    return Reward(word_f1(answer, right));
  });
}

RewardMember last_number_reward(const std::string& /*argument*/) {
  return reward_by_reference([](std::string_view answer, std::string_view right) {
    const std::optional<std::string> expected = last_number(right);
    return expected ? Reward(last_number(answer) == expected) : Reward();
  });
}

RewardMember json_match_reward(const std::string& /*argument*/) {
  RewardMember member = reward_of_each([](std::string_view completion, const RewardInput& input) {
    const std::optional<std::string> reference = reference_text(input);
    const auto expected = reference ? parse_answer_json(final_answer(*reference)) : std::nullopt;
    if (!expected) return Reward();
    const auto given = parse_answer_json(final_answer(completion));
    return Reward(given.has_value() && *given == *expected);
  });
  member.needs_reference = true;
  return member;
}

RewardMember regex_reward(const std::string& source) {
  return reward_of_each([pattern = text::Pattern::python_regex(source)](std::string_view completion,
                                                                        const RewardInput&) {
    return Reward(pattern.occurs_in(completion));
  });
}

/// A schema with its patterns compiled. Validation, unlike generation, can use all of Python's
/// regular expressions.
class AnswerSchema {
 public:
  explicit AnswerSchema(Json document) : document_(std::move(document)) {
    for (const std::string_view pattern : schema_.patterns())
      patterns_.emplace(pattern, text::Pattern::python_regex(pattern));
  }

  const Json& document() const { return document_; }
  bool accepts(const Json& value) const {
    grammar::WorkBudget budget({}, kMaxSteps);
    const auto matches = [this](std::string_view pattern, std::string_view string) {
      return patterns_.at(pattern).occurs_in(string);
    };
    return grammar::Validator(matches, budget).accepts(schema_.root(), value);
  }

 private:
  static constexpr std::uint64_t kMaxSteps = 200'000'000;

  Json document_;
  grammar::WorkBudget reading_budget_{{}, kMaxSteps};
  grammar::Schema schema_{document_, reading_budget_};
  std::map<std::string_view, text::Pattern> patterns_;
};

RewardMember json_schema_reward(const std::string& file) {
  const auto schema = std::make_shared<const AnswerSchema>(read_json_object(file));
  RewardMember member = reward_of_each([schema](std::string_view completion, const RewardInput&) {
    Json value;
    try {
      value = parse_json(final_answer(completion), "an answer");
    } catch (const Error&) {
      return Reward(0);
    }
    return Reward(schema->accepts(value));
  });
  member.definition = dump_json(schema->document());
  return member;
}

RewardMember think_format_reward(const std::string& /*argument*/) {
  return reward_of_each([](std::string_view completion, const RewardInput&) {
    return Reward(completion.rfind("<think>") == 0 &&
                  completion.find("</think>") != std::string_view::npos);
  });
}

RewardMember max_length_reward(const std::string& argument) {
  const size_t limit = to_number<size_t>(argument).value_or(0);
  if (limit == 0) throw error("'{}' is not a number of tokens", argument).cure("give 1 or more");
  return reward_of_each([limit](std::string_view, const RewardInput& input) {
    return Reward(!input.is_truncated && input.completion_ids.size() <= limit);
  });
}

struct BuiltInReward {
  std::string_view name;
  /// The placeholder of what follows the colon, or empty.
  std::string_view argument;
  /// This is null for the child process.
  RewardMember (*make)(const std::string& argument);
};

constexpr std::array kBuiltInRewards{
    BuiltInReward{"exact_match", "", exact_match_reward},
    BuiltInReward{"normalized_match", "", normalized_match_reward},
    BuiltInReward{"f1", "", f1_reward},
    BuiltInReward{"last_number", "", last_number_reward},
    BuiltInReward{"json_match", "", json_match_reward},
    BuiltInReward{"regex", "PATTERN", regex_reward},
    BuiltInReward{"json_schema", "FILE", json_schema_reward},
    BuiltInReward{"think_format", "", think_format_reward},
    BuiltInReward{"max_length", "N", max_length_reward},
    BuiltInReward{"exec", "COMMAND", nullptr},
};

Error unknown_reward_error(const std::string& name) {
  constexpr const char* kInPython = "pass the function itself to kbit.train in Python";
  const std::string last_part = name.substr(name.rfind('.') + 1);
  if (last_part == "accuracy_reward" || last_part == "reasoning_accuracy_reward") {
    return error("it is TRL's, and compares LaTeX with the package math_verify")
        .cure("use last_number if the answers are numbers, or {}", kInPython);
  }
  if (last_part == "get_soft_overlong_punishment" || last_part == "get_cosine_scaled_reward" ||
      last_part == "get_repetition_penalty_reward") {
    return error("it is TRL's, and not built into kbit")
        .cure("use max_length:N to favour short answers, or {}", kInPython);
  }
  if (last_part != name) {
    return error("kbit does not import Python code by its name")
        .cure("run it as exec:COMMAND, or {}", kInPython);
  }
  std::vector<std::string> forms;
  std::vector<std::string> names;
  for (const BuiltInReward& known : kBuiltInRewards) {
    names.emplace_back(known.name);
    forms.push_back(names.back() + (known.argument.empty() ? "" : ":") +
                    std::string(known.argument));
  }
  if (const std::optional<std::string> close = nearest(name, names))
    return error("there is no such function").cure("did you mean {}?", *close);
  return error("there is no such function").cure("choose from {}", fmt::join(forms, ", "));
}

}  // namespace

bool is_built_in_reward(const std::string& spelling) {
  const std::string_view name = std::string_view(spelling).substr(0, spelling.find(':'));
  return std::ranges::count(kBuiltInRewards, name, &BuiltInReward::name) > 0;
}

RewardSet::Member built_in_reward(const std::string& spelling, double timeout) {
  const size_t colon = spelling.find(':');
  std::string name = spelling.substr(0, colon);
  const std::string argument = colon == std::string::npos ? "" : spelling.substr(colon + 1);
  const bool is_trls = name == "think_format_reward" || name == "trl.rewards.think_format_reward";
  if (is_trls) name = "think_format_reward";
  const auto* found = std::ranges::find(
      kBuiltInRewards, is_trls ? "think_format" : std::string_view(name), &BuiltInReward::name);
  if (found == kBuiltInRewards.end()) throw unknown_reward_error(name);
  if (found->argument.empty() && colon != std::string::npos)
    throw error("it takes no argument").cure("write {} alone", name);
  if (!found->argument.empty() && argument.empty())
    throw error("its argument is missing").cure("write {}:{}", name, found->argument);

  RewardMember member =
      found->make != nullptr ? found->make(argument) : child_reward(argument, timeout);
  member.name = name;
  // A command may change when a run resumes, since mending it is the cure for its failure.
  if (member.definition.empty() && found->make != nullptr) member.definition = argument;
  return member;
}

bool has_reference_column(std::span<const std::string> columns) {
  return std::ranges::find_first_of(columns, kReferenceColumns) != columns.end();
}

std::optional<std::string> reference_text(const RewardInput& input) {
  const Json reference = reference_value(input);
  if (reference.is_null()) return {};
  return cell_as_text(reference);
}

}  // namespace kbit::train
