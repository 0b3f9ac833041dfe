#include "formats/file_checks.h"

#include <algorithm>

#include "base/error.h"
#include "formats/hub/cache.h"

namespace kbit {

bool is_inner_path(std::string_view name) {
  if (std::ranges::any_of(name, [](unsigned char c) { return c < ' ' || c == '\\'; })) return false;
  while (true) {
    const std::string_view part = name.substr(0, name.find('/'));
    if (part.empty() || part == "." || part == "..") return false;
    if (part.size() == name.size()) return true;
    name.remove_prefix(part.size() + 1);
  }
}

std::vector<std::string> names_in(const fs::path& folder, fs::file_type type) {
  std::vector<std::string> names;
  std::error_code failure;
  for (fs::directory_iterator entry(folder, failure), end; entry != end; entry.increment(failure)) {
    if (entry->status(failure).type() == type) names.push_back(entry->path().filename().string());
  }
  std::ranges::sort(names);
  return names;
}

void reject_lfs_pointer(const fs::path& path) {
  constexpr std::uintmax_t kMaxPointerBytes = 1024;
  std::error_code failure;
  if (fs::file_size(path, failure) > kMaxPointerBytes || failure) return;
  if (read_file(path).starts_with("version https://git-lfs.")) {
    throw error("{} is a Git LFS pointer, not the file itself", path.string())
        .cure("run `git lfs install` and `git lfs pull` in its folder");
  }
}

std::string cure_for_damaged(const fs::path& path) {
  const std::optional<std::string> model = hub::model_that_holds(path);
  if (!model) return "copy or download it again";
  // Deleting the link alone would leave the damaged blob to be linked again.
  std::error_code failure;
  const fs::path blob = fs::canonical(path, failure);
  return fmt::format("delete {}, then load {} while online to fetch it again",
                     (failure ? path : blob).string(), *model);
}

Error unreadable_file(const fs::path& path, const Error& failure) {
  return error("cannot read {}: {}", path.string(), failure.cause())
      .cure("{}", failure.cure().empty() ? cure_for_damaged(path) : failure.cure());
}

}  // namespace kbit
