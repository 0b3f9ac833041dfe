#include "formats/output_folder.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include <fcntl.h>
#include <fnmatch.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"

namespace kbit {
namespace {

constexpr const char* kTemplateFolder = "additional_chat_templates";

/// In the order in which files move in. A loader starts from a file of the last kind.
enum class FileRole { other, part, entry_point };

// By whole names, not by extension: `training_args.bin` and a user's own tensors are no weights.
FileRole role_of(const std::string& name) {
  constexpr std::array kEntryPoints{"model.safetensors", "consolidated.safetensors",
                                    "pytorch_model.bin", "*.safetensors.index.json",
                                    "*.bin.index.json"};
  // Left behind, a tokenizer's file, a template or a generation config would take over the new
  // model.
  constexpr std::array kParts{"*-[0-9]*-of-[0-9]*.safetensors",
                              "pytorch_model-*-of-*.bin",
                              "tokenization_*.py",
                              "chat_template.jinja",
                              "chat_template.json",
                              kTemplateFolder,
                              "generation_config.json",
                              "tokenizer.json",
                              "tokenizer_config.json",
                              "tokenizer.model",
                              "special_tokens_map.json",
                              "added_tokens.json",
                              "vocab.json",
                              "vocab.txt",
                              "merges.txt",
                              "spiece.model",
                              "sentencepiece.bpe.model",
                              "tekken.json",
                              "*.tiktoken"};
  const auto matches = [&](const char* pattern) { return fnmatch(pattern, name.c_str(), 0) == 0; };
  if (std::ranges::any_of(kEntryPoints, matches)) return FileRole::entry_point;
  return std::ranges::any_of(kParts, matches) ? FileRole::part : FileRole::other;
}

std::vector<std::string> names_by_role(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code failure;
  for (fs::directory_iterator entry(folder, failure), end; entry != end; entry.increment(failure)) {
    names.push_back(entry->path().filename().string());
  }
  if (failure) {
    throw error("cannot read {}: {}", folder.string(), failure.message())
        .cure("check its permissions");
  }
  std::ranges::sort(names, {}, role_of);
  return names;
}

// Nothing can be renamed into a mount point from outside it.
bool is_mount_point(const fs::path& folder) {
  struct statx status{};
  return statx(AT_FDCWD, folder.c_str(), 0, 0, &status) == 0 &&
         (status.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0;
}

void flush_to_disk(const fs::path& path) {
  // EINVAL comes from file systems that cannot flush a folder.
  if (fsync(Descriptor::open(path, O_RDONLY).get()) != 0 && errno != EINVAL) {
    throw system_error("cannot write {}", path.string()).cure("check that its disk has room");
  }
}

/// Renames that are undone at the end of the scope, unless they are kept.
class Renames {
 public:
  Renames() = default;
  Renames(const Renames&) = delete;
  Renames& operator=(const Renames&) = delete;
  ~Renames() {
    for (size_t i = done_.size(); i-- > 0;) {
      std::rename(done_[i].second.c_str(), done_[i].first.c_str());
    }
  }

  void add(const fs::path& from, const fs::path& to) {
    if (std::rename(from.c_str(), to.c_str()) != 0) {
      throw system_error("cannot move {} to {}", from.string(), to.string())
          .cure("check the permissions, or choose another output folder");
    }
    done_.emplace_back(from, to);
  }
  void keep() { done_.clear(); }

 private:
  std::vector<std::pair<fs::path, fs::path>> done_;
};

}  // namespace

OutputFolder::OutputFolder(const fs::path& target, bool overwrite) : overwrite_(overwrite) {
  if (target.empty()) throw error("the output folder's name is empty").cure("give a path");
  std::error_code failure;
  const auto cannot_create = [&] {
    return error("cannot create {}: {}", target.string(), failure.message())
        .cure("check the path and its permissions");
  };
  target_ = fs::weakly_canonical(fs::absolute(target), failure);
  if (failure) throw cannot_create();
  if (!target_.has_filename()) target_ = target_.parent_path();

  const fs::path parent = target_.parent_path();
  const bool inside =
      check_target() && (is_mount_point(target_) || access(parent.c_str(), W_OK) != 0);
  temporary_ = (inside ? target_ : parent) /
               fmt::format("{}.{:08x}.tmp", target_.filename().string(), std::random_device()());
  if (!fs::create_directories(temporary_, failure)) throw cannot_create();
}

OutputFolder::~OutputFolder() {
  std::error_code ignored;
  fs::remove_all(temporary_, ignored);
}

void OutputFolder::commit() {
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(temporary_)) {
    flush_to_disk(entry.path());
  }
  // Checked again, since the work may have taken hours.
  if (check_target()) return merge_into_target();
  flush_to_disk(temporary_);
  Renames renames;
  renames.add(temporary_, target_);
  renames.keep();
}

bool OutputFolder::check_target() const {
  std::error_code failure;
  if (!fs::exists(fs::symlink_status(target_, failure))) return false;
  if (!fs::is_directory(target_, failure)) {
    throw error("{} exists and is not a folder", target_.string())
        .cure("choose another output folder");
  }
  if (access(target_.c_str(), W_OK) != 0) {
    throw system_error("cannot write to {}", target_.string()).cure("check its permissions");
  }
  const auto is_foreign = [&](const std::string& name) { return target_ / name != temporary_; };
  if (!overwrite_ && std::ranges::any_of(names_by_role(target_), is_foreign)) {
    throw error("{} exists and is not empty", target_.string())
        .cure("choose another output folder, or add --overwrite");
  }
  return true;
}

// File by file, because the folder itself must stay: it may be a shell's working directory, and
// the user's other files must never be anywhere that is cleaned up.
void OutputFolder::merge_into_target() const {
  const std::vector<std::string> fresh = names_by_role(temporary_);
  std::vector<std::string> old = names_by_role(target_);
  std::ranges::reverse(old);
  const fs::path displaced = temporary_ / ".displaced";
  fs::create_directory(displaced);

  Renames renames;
  for (const std::string& name : old) {
    const bool replaced = std::ranges::find(fresh, name) != fresh.end();
    if (!fs::is_directory(fs::symlink_status(target_ / name)) || name == kTemplateFolder) {
      if (replaced || role_of(name) != FileRole::other)
        renames.add(target_ / name, displaced / name);
    } else if (replaced) {
      throw error("cannot write {}, because a folder has that name", (target_ / name).string())
          .cure("move that folder away");
    }
  }
  for (const std::string& name : fresh) renames.add(temporary_ / name, target_ / name);
  flush_to_disk(target_);
  renames.keep();
  std::error_code ignored;
  fs::remove_all(temporary_, ignored);
}

}  // namespace kbit
