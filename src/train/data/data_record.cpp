#include "train/data/data_record.h"

#include <algorithm>
#include <array>
#include <string_view>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"

namespace kbit::train {
namespace {

/// The names are in the order of Split::By.
constexpr std::array<std::string_view, 5> kSplitNames{"nothing", "files", "prompt", "whole_row",
                                                      "shuffle"};

/// The names are in the order of RowKind.
constexpr std::array<std::string_view, 6> kRowKindNames{
    "answers", "pairs", "labelled_completions", "prompts", "classes", "scored_pairs"};

/// Calls `visit(name, member)` for each option that is recorded only if it is not at its default.
template <class Visit>
void for_optional_row_options(const Visit& visit) {
  visit("rename_columns", &RowFormat::rename_columns);
  visit("rename_message_keys", &RowFormat::rename_message_keys);
  visit("rename_roles", &RowFormat::rename_roles);
  visit("response_template", &RowFormat::response_template);
  visit("raw", &RowFormat::raw);
  visit("dataset_exact_deduplication", &RowFormat::dataset_exact_deduplication);
  visit("excess_length_strategy", &RowFormat::excess_length_strategy);
}

/// Calls `visit(name, member)` for each option that every record has, except `max_bad_fraction`,
/// which may be unset.
template <class Visit>
void for_row_options(const Visit& visit) {
  visit("data_encoding", &RowFormat::data_encoding);
  visit("sample_by", &RowFormat::sample_by);
  visit("dataset_config", &RowFormat::dataset_config);
  visit("dataset_train_split", &RowFormat::dataset_train_split);
  visit("dataset_test_split", &RowFormat::dataset_test_split);
  visit("prompt_field", &RowFormat::prompt_field);
  visit("completion_field", &RowFormat::completion_field);
  visit("dataset_text_field", &RowFormat::dataset_text_field);
  visit("eos_token", &RowFormat::eos_token);
  visit("max_length", &RowFormat::max_length);
  visit("assistant_only_loss", &RowFormat::assistant_only_loss);
  visit("completion_only_loss", &RowFormat::completion_only_loss);
}

template <class Value>
void read_member(const Json& object, const char* key, Value& value) {
  const Json& member = object.at(key);
  if constexpr (std::is_integral_v<Value> && !std::is_same_v<Value, bool>) {
    if (!member.is_number_unsigned() || !std::in_range<Value>(member.get<std::uint64_t>()))
      throw error("{} is no count", key);
  }
  member.get_to(value);
}

Split split_from_json(const Json& json) {
  const auto* name = std::ranges::find(kSplitNames, json.at("by").get<std::string>());
  if (name == kSplitNames.end()) throw Error("its kind of split is unknown");
  Split split{.by = static_cast<Split::By>(name - kSplitNames.begin())};
  read_member(json, "seed", split.seed);
  read_member(json, "fraction", split.fraction);
  read_member(json, "rows", split.rows);
  read_member(json, "digest", split.digest);
  const auto* kind = std::ranges::find(kRowKindNames, json.value("row_kind", "answers"));
  if (kind == kRowKindNames.end()) throw Error("its kind of row is unknown");
  split.kind = static_cast<RowKind>(kind - kRowKindNames.begin());
  if (json.contains("max_samples")) read_member(json, "max_samples", split.max_samples);
  if (split.fraction < 0 || split.fraction > 1) throw Error("fraction is not from 0 to 1");
  if ((split.rows == 0) != (split.by == Split::By::nothing))
    throw Error("its count of rows contradicts its kind of split");
  return split;
}

Json split_as_json(const Split& split) {
  Json json{{"by", kSplitNames.at(static_cast<size_t>(split.by))},
            {"seed", split.seed},
            {"fraction", split.fraction},
            {"rows", split.rows},
            {"digest", split.digest}};
  if (split.kind != RowKind::answers)
    json["row_kind"] = kRowKindNames.at(static_cast<size_t>(split.kind));
  if (split.max_samples != 0) json["max_samples"] = split.max_samples;
  return json;
}

}  // namespace

std::vector<std::string> private_options_of(const RowFormat& format,
                                            std::span<const DatasetSource> datasets) {
  std::vector<std::string> names;
  if (!format.system.empty()) names.emplace_back("system");
  if (!format.prompt_template.empty()) names.emplace_back("prompt_template");
  if (!format.completion_template.empty()) names.emplace_back("completion_template");
  if (!datasets.empty()) names.emplace_back("datasets");
  return names;
}

DataRecord DataRecord::read(const fs::path& file) {
  const Json json = read_json_object(file);
  const auto refusal = [&](std::string_view reason) {
    return error("{} is not as kbit writes it: {}", file.string(), reason)
        .cure("fetch the adapter again");
  };
  DataRecord record{.compat = read_compat_version(json, file)};
  try {
    const Json& options = json.at("options");
    for_row_options(
        [&](const char* name, auto member) { read_member(options, name, record.format.*member); });
    for_optional_row_options([&](const char* name, auto member) {
      if (options.contains(name)) read_member(options, name, record.format.*member);
    });
    if (json.contains("private_options")) json["private_options"].get_to(record.private_options);
    if (const Json& limit = options.at("max_bad_fraction"); !limit.is_null())
      record.format.max_bad_fraction = limit.get<double>();
    read_member(options, "allow_special_tokens", record.allow_special_tokens);
    record.has_preferences = json.value("preferences", false);
    record.split = split_from_json(json.at("held_out"));
  } catch (const Json::exception& failure) {
    throw refusal(failure.what());
  } catch (const Error& failure) {
    throw refusal(failure.cause());
  }
  return record;
}

void DataRecord::write(const fs::path& folder) const {
  Json options;
  for_row_options([&](const char* name, auto member) { options[name] = format.*member; });
  options["max_bad_fraction"] = format.max_bad_fraction ? Json(*format.max_bad_fraction) : Json();
  options["allow_special_tokens"] = allow_special_tokens;
  const RowFormat usual;
  for_optional_row_options([&](const char* name, auto member) {
    if (format.*member != usual.*member) options[name] = format.*member;
  });
  Json json{{kCompatVersionKey, static_cast<int>(compat)},
            {"options", std::move(options)},
            {"held_out", split_as_json(split)}};
  if (!private_options.empty()) json["private_options"] = private_options;
  if (has_preferences) json["preferences"] = true;
  write_json_file(folder / kDataRecordFile, json);
}

void DataRecord::require_private_options(const RowOptions& given) const {
  const std::vector<std::string> present = private_options_of(given, given.datasets);
  std::vector<std::string> missing;
  for (const std::string& name : private_options) {
    // Rows that were held out in files of their own do not depend on the training data.
    if (name == "datasets" && split.by == Split::By::files) continue;
    if (std::ranges::count(present, name) == 0) missing.push_back(name);
  }
  if (missing.empty()) return;
  throw error(
      "the adapter's run had {}, which its folder does not record, since that may be private",
      fmt::format("{}", fmt::join(missing, " and ")))
      .cure("give the same again with --held-out, or score the file that --save-held-out wrote");
}

RowFormat DataRecord::as_defaults_for(RowFormat given) const {
  const RowFormat usual;
  const auto fill = [&](const char* /*name*/, auto member) {
    if (given.*member == usual.*member) given.*member = format.*member;
  };
  for_row_options(fill);
  for_optional_row_options(fill);
  if (!given.max_bad_fraction) given.max_bad_fraction = format.max_bad_fraction;
  return given;
}

}  // namespace kbit::train
