// Looking at a model's files, whatever their format.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"
#include "kbit/error.h"

namespace kbit {

/// Whether `name`, which a stranger may have chosen, stays inside any folder that it is joined to.
bool is_inner_path(std::string_view name);

/// The sorted names of the entries of one type in `folder`. Empty if it cannot be read.
std::vector<std::string> names_in(const fs::path& folder, fs::file_type type);

/// Throws if `path` is the stub that a clone without Git LFS leaves in place of a large file.
void reject_lfs_pointer(const fs::path& path);

/// What the user must do to get a good copy of a damaged file, in the hub's cache or elsewhere.
std::string cure_for_damaged(const fs::path& path);

/// A parser's `failure` with the file's name, and with that cure unless it has its own.
Error unreadable_file(const fs::path& path, const Error& failure);

}  // namespace kbit
