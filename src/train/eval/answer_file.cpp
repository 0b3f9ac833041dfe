#include "train/eval/answer_file.h"

#include <algorithm>
#include <optional>

#include <nlohmann/json.hpp>

#include "base/json_numbers.h"
#include "train/rewards/built_in.h"

namespace kbit::train {
namespace {

Json saved_answer(const ModelAnswers& of, size_t index) {
  const auto or_null = [](const auto& value) { return value ? Json(*value) : Json(); };
  const RewardInput& input = of.answers->batch.inputs[index];
  const RewardTable& scores = of.answers->scores;
  const Json first = scores.rewards.empty() ? Json() : or_null(scores.rewards.front()[index]);
  Json line{{"model", of.model},
            {"miss", first.is_null() ? Json() : Json(first < 1)},
            {"prompt", parse_json_as_spelled(input.prompt_json, "a prompt")},
            {"reference", or_null(reference_text(input))},
            {"answer", of.answers->texts[index]},
            {"finish_reason", input.is_truncated ? "length" : "stop"},
            {"scores", Json::object()}};
  for (size_t metric = 0; metric < scores.rewards.size(); ++metric)
    line["scores"][of.answers->series[metric].name] = or_null(scores.rewards[metric][index]);
  for (const auto& [name, values] : scores.extras) line["extras"][name] = values[index];
  if (of.base != nullptr) line["base_answer"] = of.base->texts[index];
  return line;
}

}  // namespace

void write_answer_file(const fs::path& file, std::span<const ModelAnswers> models) {
  size_t count = 0;
  for (const ModelAnswers& model : models) count = std::max(count, model.answers->texts.size());
  AtomicFile output(file);
  for (size_t index = 0; index < count; ++index) {
    for (const ModelAnswers& model : models) {
      if (index < model.answers->texts.size())
        output.write(dump_json(saved_answer(model, index)) + "\n");
    }
  }
  output.commit();
}

}  // namespace kbit::train
