// Identifies the files of a folder that belong to the model or the adapter in it.
#pragma once

#include <set>
#include <string>

#include "base/files.h"

namespace kbit {

/// Whether a loader starts from the file of this name.
bool is_entry_point(const std::string& name);
/// Whether a loader would take a file of this name for part of any model that lay beside it.
bool is_model_file_name(const std::string& name);

/// Returns the `names` in `folder` that make up its model or adapter: the weights, the configs, the
/// tokenizer and the chat templates. The set is empty if the folder holds neither.
std::set<std::string> result_files(const fs::path& folder, const std::set<std::string>& names);

}  // namespace kbit
