#include "formats/staging.h"

#include <cstdio>
#include <random>

#include <fcntl.h>
#include <nlohmann/json.hpp>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/json.h"
#include "formats/file_checks.h"
#include "formats/result_files.h"

namespace kbit {
namespace {

constexpr const char* kLockFile = "lock";
constexpr const char* kJournalFile = "journal.json";

using EntryNames = std::set<std::string>;

EntryNames entry_names(const fs::path& folder) {
  EntryNames names;
  std::error_code failure;
  for (fs::directory_iterator entry(folder, failure), end; entry != end; entry.increment(failure))
    names.insert(entry->path().filename().string());
  if (failure) {
    throw error("cannot read {}: {}", folder.string(), failure.message())
        .cure("check its permissions");
  }
  return names;
}

bool is_real_folder(const fs::path& path) {
  std::error_code absent;
  return fs::is_directory(fs::symlink_status(path, absent));
}

// Nothing can be renamed into a mount point from outside it.
bool is_mount_point(const fs::path& folder) {
  struct statx status{};
  return statx(AT_FDCWD, folder.c_str(), 0, 0, &status) == 0 &&
         (status.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0;
}

void flush_to_disk(const fs::path& path) {
  // EINVAL comes from file systems that cannot flush a folder.
  if (fsync(Descriptor::open(path, O_RDONLY).get()) != 0 && errno != EINVAL)
    throw system_error("cannot write {}", path.string()).cure("check that its disk has room");
}

void move_entry(const fs::path& from, const fs::path& to) {
  if (std::rename(from.c_str(), to.c_str()) == 0) return;
  throw system_error("cannot move {} to {}", from.string(), to.string())
      .cure("check the permissions, or choose another output folder");
}

bool exchange_folders(const fs::path& a, const fs::path& b) {
  return renameat2(AT_FDCWD, a.c_str(), AT_FDCWD, b.c_str(), RENAME_EXCHANGE) == 0;
}

/// Copies a file or a tree as hard links. Fails once it has used up `entries`.
bool link_tree(const fs::path& from, const fs::path& to, int& entries) {
  if (--entries < 0) return false;
  if (!is_real_folder(from)) return linkat(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), 0) == 0;
  std::error_code failure;
  if (is_mount_point(from) || !fs::create_directory(to, from, failure)) return false;
  for (fs::directory_iterator entry(from, failure), end; entry != end; entry.increment(failure)) {
    if (!link_tree(entry->path(), to / entry->path().filename(), entries)) return false;
  }
  return !failure;
}

/// The files that a loader starts from are removed first and added last, so that no mixture of old
/// and new files can be loaded.
void replace_entries(const fs::path& folder, const EntryNames& replaced, const fs::path& fresh) {
  for (const bool entry_points : {true, false}) {
    for (const std::string& name : replaced) {
      if (is_entry_point(name) == entry_points) fs::remove_all(folder / name);
    }
  }
  for (const bool entry_points : {false, true}) {
    for (const std::string& name : entry_names(fresh)) {
      if (is_entry_point(name) == entry_points) move_entry(fresh / name, folder / name);
    }
  }
  flush_to_disk(folder);
}

}  // namespace

Staging::Staging(const fs::path& target) {
  std::error_code failure;
  target_ = fs::absolute(target);
  if (!target_.has_filename()) target_ = target_.parent_path();
  // A link to a folder is followed. A link to a file is replaced, as a rename does.
  target_ = fs::is_directory(target_, failure)
                ? fs::canonical(target_, failure)
                : fs::weakly_canonical(target_.parent_path(), failure) / target_.filename();
  if (!failure) fs::create_directories(target_.parent_path(), failure);
  if (failure) {
    throw error("cannot create {}: {}", target.string(), failure.message())
        .cure("check the path and its permissions");
  }
  const bool is_inside =
      is_real_folder(target_) &&
      (is_mount_point(target_) || access(target_.parent_path().c_str(), W_OK) != 0 ||
       is_real_folder(target_ / kInnerStaging));
  root_ = is_inside ? target_ / kInnerStaging : fs::path(target_.string() + kStagingSuffix);
  lock();
  finish_journal();
  for (const std::string& name : entry_names(root_)) {
    if (name != kLockFile) fs::remove_all(root_ / name);
  }
  // The name is random because locks may be host-local: another host's writer may then remove this
  // folder, but never writes into it.
  fresh_ = root_ / fmt::format("new-{:08x}", std::random_device()());
  fs::create_directory(fresh_);
}

Staging::~Staging() {
  std::error_code ignored;
  if (fs::exists(root_ / kJournalFile, ignored)) return;
  // The lock goes last, so that the next writer's files are safe from this clean-up.
  for (fs::directory_iterator entry(root_, ignored), end; entry != end; entry.increment(ignored)) {
    if (entry->path().filename() != kLockFile) fs::remove_all(entry->path(), ignored);
  }
  fs::remove(root_ / kLockFile, ignored);
  lock_ = Descriptor();
  fs::remove(root_, ignored);
}

void Staging::lock() {
  const fs::path file = root_ / kLockFile;
  // A writer that is ending may remove the folder or the file between any two of these steps.
  while (true) {
    if (mkdir(root_.c_str(), 0777) != 0 && errno != EEXIST) {
      throw system_error("cannot create {}", target_.string())
          .cure("check the path and its permissions");
    }
    const Descriptor folder(open(root_.c_str(), O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
    const int number = folder.get() < 0 ? -1
                                        : openat(folder.get(), kLockFile,
                                                 O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (number < 0 && errno == ENOENT) continue;
    if (number < 0) throw system_error("cannot use {}", root_.string()).cure("remove it");
    lock_ = Descriptor(number);
    // Other failures come from file systems that have no locks.
    if (flock(number, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      throw error("another run is writing to {}", target_.string())
          .cure("wait for it, or choose another output");
    }
    struct stat held{};
    struct stat named{};
    if (fstat(number, &held) == 0 && stat(file.c_str(), &named) == 0 && held.st_ino == named.st_ino)
      return;
  }
}

std::set<std::string> Staging::names_in_target() const {
  EntryNames names = is_real_folder(target_) ? entry_names(target_) : EntryNames();
  names.erase(kInnerStaging);
  return names;
}

void Staging::publish_folder(const std::set<std::string>& replaced) {
  const InterruptHold hold;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(fresh_))
    flush_to_disk(entry.path());
  flush_to_disk(fresh_);
  if (!is_real_folder(target_)) return move_entry(fresh_, target_);
  if (!publish_by_exchange(replaced)) publish_by_journal(replaced);
}

// A hard-linked copy of the final folder is swapped in while the original is updated, and then
// swapped back, so that the update is atomic and the folder keeps its inode.
bool Staging::publish_by_exchange(const std::set<std::string>& replaced) {
  const fs::path copy = root_ / "exchanged";
  std::error_code failure;
  if (root_.parent_path() == target_ || !fs::create_directory(copy, target_, failure)) return false;
  int entries = 20'000;
  for (const std::string& name : entry_names(fresh_)) {
    if (!link_tree(fresh_ / name, copy / name, entries)) return false;
  }
  for (const std::string& name : entry_names(target_)) {
    if (!replaced.contains(name) && !link_tree(target_ / name, copy / name, entries)) return false;
  }
  flush_to_disk(copy);
  if (!exchange_folders(copy, target_)) return false;
  try {
    replace_entries(copy, replaced, fresh_);
    exchange_folders(copy, target_);
  } catch (const std::exception&) {
    // The result is published, and the copy simply stays in the folder's place.
  }
  return true;
}

void Staging::publish_by_journal(const std::set<std::string>& replaced) {
  write_json_file(root_ / kJournalFile, {{"from", fresh_.filename().string()},
                                         {"replaced", replaced},
                                         {"written", entry_names(fresh_)}});
  flush_to_disk(root_);
  finish_journal();
}

void Staging::finish_journal() {
  const fs::path path = root_ / kJournalFile;
  if (!fs::exists(path)) return;
  const Json journal = read_json_object(path);
  // The journal is untrusted, so no name in it may lead outside the folder.
  const auto plain_name = [&](const Json& value) {
    std::string name = value.is_string() ? value.get<std::string>() : "";
    if (!is_inner_path(name) || name.find('/') != std::string::npos)
      throw error("{} is damaged", path.string()).cure("remove {}", root_.string());
    return name;
  };
  const fs::path from = root_ / plain_name(journal.value("from", Json()));
  if (is_real_folder(from) && is_real_folder(target_)) {
    EntryNames replaced;
    for (const Json& name : journal.value("replaced", Json())) replaced.insert(plain_name(name));
    const EntryNames waiting = entry_names(from);
    for (const Json& name : journal.value("written", Json())) {
      if (!waiting.contains(plain_name(name))) replaced.erase(plain_name(name));
    }
    replace_entries(target_, replaced, from);
  }
  fs::remove(path);
}

void finish_publishing(const fs::path& folder) {
  std::error_code absent;
  const fs::path real = fs::canonical(folder, absent);
  if (absent) return;
  for (const fs::path& root : {real / kInnerStaging, fs::path(real.string() + kStagingSuffix)}) {
    if (!fs::exists(root / kJournalFile, absent)) continue;
    const Staging finished(real);
  }
}

}  // namespace kbit
