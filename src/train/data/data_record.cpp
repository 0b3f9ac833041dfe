#include "train/data/data_record.h"

#include <algorithm>
#include <array>
#include <string_view>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"

namespace kbit::train {
namespace {

/// The names are in the order of Split::By.
constexpr std::array<std::string_view, 5> kSplitNames{"nothing", "files", "prompt", "whole_row",
                                                      "shuffle"};

/// Calls `visit(name, member)` for each option except `max_bad_fraction`, which may be unset.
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
  if (split.fraction < 0 || split.fraction > 1) throw Error("fraction is not from 0 to 1");
  if ((split.rows == 0) != (split.by == Split::By::nothing))
    throw Error("its count of rows contradicts its kind of split");
  return split;
}

}  // namespace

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
    if (const Json& limit = options.at("max_bad_fraction"); !limit.is_null())
      record.format.max_bad_fraction = limit.get<double>();
    read_member(options, "allow_special_tokens", record.allow_special_tokens);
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
  write_json_file(folder / kDataRecordFile,
                  {{kCompatVersionKey, static_cast<int>(compat)},
                   {"options", std::move(options)},
                   {"held_out",
                    {{"by", kSplitNames.at(static_cast<size_t>(split.by))},
                     {"seed", split.seed},
                     {"fraction", split.fraction},
                     {"rows", split.rows},
                     {"digest", split.digest}}}});
}

RowFormat DataRecord::as_defaults_for(RowFormat given) const {
  const RowFormat usual;
  for_row_options([&](const char* /*name*/, auto member) {
    if (given.*member == usual.*member) given.*member = format.*member;
  });
  if (!given.max_bad_fraction) given.max_bad_fraction = format.max_bad_fraction;
  return given;
}

}  // namespace kbit::train
