#include "train/data/schema_hints.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_numbers.h"
#include "base/os/shell.h"
#include "train/data/messages.h"

namespace kbit::train {

std::string suggested_options(const Json& row) {
  std::vector<std::pair<size_t, std::string>> texts;
  for (const auto& [name, value] : row.items()) {
    if (value.is_string() || value.is_array()) texts.emplace_back(dump_json(value).size(), name);
  }
  if (texts.size() > 2) {
    std::vector<std::pair<size_t, std::string>> sorted = texts;
    std::ranges::sort(sorted, std::greater());
    std::erase_if(texts, [&](const auto& text) { return text < sorted[1]; });
  }
  if (texts.size() == 1)
    return spell_options("--dataset-text-field ") + shell_quoted(shortened(texts[0].second));
  const auto is_answer = [](const std::string& name) {
    return std::ranges::any_of(
        std::array{"answer", "output", "response", "completion", "reply", "target"},
        [&](const char* word) { return normalized_name(name).find(word) != std::string::npos; });
  };
  if (texts.size() == 2 && is_answer(texts[0].second) && !is_answer(texts[1].second))
    std::swap(texts[0], texts[1]);
  if (texts.empty()) return spell_options("--prompt-field NAME --completion-field NAME");
  return format_message("--prompt-field {} --completion-field {}",
                        shell_quoted(shortened(texts[0].second)),
                        shell_quoted(shortened(texts[1].second)));
}

void require_no_target_column(const Json& row) {
  // A model learns a class's name better than its number, so columns of names come first.
  constexpr std::array kTargets{"label_text", "label_name", "label",       "labels", "class",
                                "target",     "sentiment",  "intent",      "answer", "response",
                                "output",     "completion", "translation", "summary"};
  std::vector<std::string> names;
  for (const auto& [name, value] : row.items()) {
    // A list named `labels` belongs to a pre-tokenized text, and is not a target.
    if (!value.is_structured()) names.push_back(normalized_name(name));
  }
  const auto* target = std::ranges::find_first_of(kTargets, names);
  if (target == kTargets.end()) return;
  throw error("the columns text and {} can be trained in two ways", *target)
      .cure(
          "give --prompt-field 'text' --completion-field '{0}' to learn the {0} of each text, or "
          "--dataset-text-field 'text' to learn the texts alone",
          *target);
}

}  // namespace kbit::train
