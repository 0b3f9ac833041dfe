#include "train/data/skip_flags.h"

#include <algorithm>
#include <array>

#include <nlohmann/json.hpp>

#include "base/json_numbers.h"
#include "base/strings.h"
#include "train/data/messages.h"

namespace kbit::train {
namespace {

/// The boolean flags of Axolotl, ms-swift, TRL and LLaMA-Factory.
constexpr std::array kFlagKeys{"train", "training", "loss", "label", "kto_tag"};
/// The loss weights of OpenAI, LLaMA-Factory and ms-swift.
constexpr std::array kWeightKeys{"weight", "loss_weight", "loss_scale"};

// The string "false" counts too, since CSV cells are all text.
bool is_false(const Json& value) {
  return value == false ||
         (value.is_string() && normalized_name(value.get_ref<const std::string&>()) == "false");
}

bool is_false_or_zero(const Json& value) {
  return is_false(value) || number_in_cell(value) == 0;
}

/// `object` is a message, a part of its content, or a span of that.
bool has_skip_flag(const Json& object) {
  const auto is_off = [&](const char* key) { return is_false_or_zero(field_of(object, key)); };
  return std::ranges::any_of(kFlagKeys, is_off) || std::ranges::any_of(kWeightKeys, is_off);
}

}  // namespace

std::optional<long double> number_in_cell(const Json& value) {
  if (!value.is_string()) return number_of(value);
  return to_number<double>(trim(value.get_ref<const std::string&>()));
}

bool is_row_skip_flag(std::string_view name, const Json& value) {
  // A numeric `label` is a class, and a numeric `loss` is a measurement, so 0 is not a flag here.
  if (name == "label" || name == "loss") return is_false(value);
  return (std::ranges::count(kFlagKeys, name) > 0 || std::ranges::count(kWeightKeys, name) > 0) &&
         is_false_or_zero(value);
}

bool is_message_skipped(const Json& message, const Json& content, const std::string& field) {
  for (const char* key : kWeightKeys) {
    const Json& weight = field_of(message, key);
    if (weight.is_null() || weight.is_boolean() || is_false_or_zero(weight) ||
        number_in_cell(weight) == 1)
      continue;
    throw error("{}.{} is {}, where 0 or 1 is expected", field, key, dump_json(weight));
  }
  if (has_skip_flag(message)) return true;
  // Axolotl can also flag the parts of a content, or spans of it.
  for (const Json* pieces :
       {&content, &field_of(message, "train_detail"), &field_of(message, "training_detail")}) {
    if (!pieces->is_array() || std::ranges::none_of(*pieces, has_skip_flag)) continue;
    if (message["role"] != "assistant" || std::ranges::all_of(*pieces, has_skip_flag)) return true;
    throw error("{} marks only a part of an answer as not to be trained", field)
        .cure("train the whole answer or none of it, or move that part into the prompt");
  }
  return false;
}

void ZeroLabels::add(const Json& label, std::uint64_t answer, std::int64_t line) {
  const std::optional<long double> number = number_in_cell(label);
  if (number != 0) {
    has_other_classes_ = has_other_classes_ || (number && number != 1);
  } else if (zeros_++ == 0) {
    first_line_ = line;
    first_answer_ = answer;
  } else {
    answers_differ_ = answers_differ_ || answer != first_answer_;
  }
}

void ZeroLabels::require_classes(const std::string& file) const {
  if (zeros_ == 0 || has_other_classes_ || (zeros_ > 1 && !answers_differ_)) return;
  throw error("label is 0 in line {} of {}, which may mark a rejected answer or name a class",
              first_line_, file)
      .cure("write false and true to leave such rows out, or rename the column to train on them");
}

}  // namespace kbit::train
