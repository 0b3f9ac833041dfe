// Checks on a model's files that apply to every format.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"
#include "kbit/error.h"

namespace kbit {

/// Whether the untrusted relative path `name` stays inside any folder that it is joined to.
bool is_inner_path(std::string_view name);

/// Returns the sorted names of the entries of one type in `folder`, or none if it is unreadable.
std::vector<std::string> names_in(const fs::path& folder, fs::file_type type);

/// Throws if `path` is the stub that a clone without Git LFS leaves in place of a large file.
void reject_lfs_pointer(const fs::path& path);

/// Returns advice on replacing a damaged file, in the hub cache or elsewhere.
std::string cure_for_damaged(const fs::path& path);

/// Adds the file's name to a parser's `failure`, and `cure_for_damaged` unless it has its own cure.
Error unreadable_file(const fs::path& path, const Error& failure);

}  // namespace kbit
