// The forms of a run's log entries, and look-ups in the log.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "base/json.h"
#include "kbit/train_log.h"

namespace kbit::train {

/// Whether the name is that of a field of every entry, which no metric can take.
bool is_entry_field(std::string_view name);

/// These convert an entry of trainer_state.json. Reading throws Json::exception for a damaged one.
Json entry_as_json(const LogEntry& entry);
LogEntry entry_from_json(const Json& json);

/// Returns the values under the tags that Trainer gives trackers: "train/loss", "eval/loss".
Metrics tagged_values(const LogEntry& entry);

/// Returns the last evaluation or training entry up to `step`, else the first, else null.
const LogEntry* entry_at(std::span<const LogEntry> history, bool held_out, std::int64_t step);
/// Returns the values of both kinds of entry at `step`.
Metrics last_values(std::span<const LogEntry> history, std::int64_t step);

}  // namespace kbit::train
