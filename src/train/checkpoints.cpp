#include "train/checkpoints.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <set>
#include <utility>

#include <fcntl.h>
#include <fnmatch.h>
#include <nlohmann/json.hpp>
#include <sys/file.h>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/random.h"
#include "base/strings.h"
#include "formats/file_checks.h"
#include "formats/output_folder.h"
#include "train/run_state.h"
#include "train/tensorboard.h"

namespace kbit::train {
namespace {

constexpr int kCheckpointVersion = 1;
constexpr const char* kManifestFile = "kbit_checkpoint.json";
constexpr std::string_view kCheckpointPrefix = "checkpoint-";

std::optional<std::int64_t> checkpoint_step(const fs::path& path) {
  const std::string name = path.filename().string();
  if (!name.starts_with(kCheckpointPrefix)) return {};
  return to_number<std::int64_t>(name.substr(kCheckpointPrefix.size()));
}

/// The newest first.
std::map<std::int64_t, fs::path, std::greater<>> checkpoints_in(const fs::path& folder) {
  std::map<std::int64_t, fs::path, std::greater<>> found;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, absent)) {
    const std::optional<std::int64_t> step = checkpoint_step(entry.path());
    if (step && entry.is_directory()) found[*step] = entry.path();
  }
  return found;
}

Json size_and_checksum(const fs::path& path) {
  constexpr size_t kPart = 1 << 21;
  const MappedFile file(path);
  std::uint64_t sum = 0;
  for (auto rest = file.bytes(); !rest.empty();) {
    const auto part = rest.first(std::min(kPart, rest.size()));
    for (size_t i = 0; i < part.size(); i += sizeof(sum)) {
      std::uint64_t word = 0;
      std::memcpy(&word, &part[i], std::min(sizeof(word), part.size() - i));
      sum = mix_bits(sum ^ word);
    }
    file.release(part);
    rest = rest.subspan(part.size());
  }
  return {{"bytes", file.bytes().size()}, {"checksum", fmt::format("{:016x}", sum)}};
}

/// It loses its name first, so that no half of it can be found.
void remove_checkpoint(const fs::path& checkpoint) {
  const fs::path doomed = checkpoint.string() + ".removing.tmp";
  fs::rename(checkpoint, doomed);
  fs::remove_all(doomed);
}

void replace_checkpoint(const fs::path& checkpoint, const fs::path& fresh) {
  if (renameat2(AT_FDCWD, fresh.c_str(), AT_FDCWD, checkpoint.c_str(), RENAME_EXCHANGE) == 0) {
    fs::remove_all(fresh);
    return;
  }
  // Network file systems cannot exchange names.
  const fs::path doomed = checkpoint.string() + ".removing.tmp";
  fs::rename(checkpoint, doomed);
  fs::rename(fresh, checkpoint);
  fs::remove_all(doomed);
}

bool is_half_written(const fs::path& path) {
  const auto matches = [&](const char* pattern) {
    return fnmatch(pattern, path.filename().c_str(), 0) == 0;
  };
  return matches("checkpoint-[0-9]*.????????.tmp") || matches("trainer_state.json.????????.tmp");
}

}  // namespace

std::optional<std::string> checkpoint_fault(const fs::path& checkpoint) {
  try {
    const Json manifest = read_json_object(checkpoint / kManifestFile);
    const Json version = manifest.value("format_version", Json());
    if (version != kCheckpointVersion) {
      return fmt::format("its format_version is {}, and this kbit reads {}", version.dump(),
                         kCheckpointVersion);
    }
    const Json files = manifest.value("files", Json());
    if (!files.is_object() || files.empty()) return fmt::format("{} lists no files", kManifestFile);
    for (const auto& [name, expected] : files.items()) {
      if (!is_inner_path(name))
        return fmt::format("{} lists a file outside its folder", kManifestFile);
      if (size_and_checksum(checkpoint / name) != expected) {
        return fmt::format("{} was cut short or changed", name);
      }
    }
    return {};
  } catch (const Error& failure) {
    return failure.cause();
  }
}

void require_own_checkpoints(const fs::path& folder) {
  for (const auto& [step, checkpoint] : checkpoints_in(folder)) {
    if (fs::exists(checkpoint / kManifestFile) || fs::exists(checkpoint / kRunStateFile)) continue;
    throw error("{} is not a checkpoint of kbit's", checkpoint.string())
        .cure("move it away, or choose another output folder");
  }
}

bool holds_no_results(const fs::path& folder) {
  const auto is_leftover = [](const fs::path& path) {
    return is_half_written(path) || (path.filename() == kEventFolder && fs::is_directory(path));
  };
  return !fs::exists(folder) || std::all_of(fs::directory_iterator(folder), {}, is_leftover);
}

std::optional<fs::path> find_checkpoint(const fs::path& folder) {
  const fs::path named = folder.has_filename() ? folder : folder.parent_path();
  auto candidates = checkpoints_in(named);
  if (candidates.empty() && fs::is_directory(named)) {
    if (const std::optional<std::int64_t> step = checkpoint_step(named)) {
      candidates = checkpoints_in(named.has_parent_path() ? named.parent_path() : ".");
      candidates.erase(candidates.begin(), candidates.find(*step));
    } else if (fs::exists(named / kManifestFile)) {
      candidates[0] = named;
    }
  }
  if (candidates.empty()) return {};
  for (const auto& [step, checkpoint] : candidates) {
    const std::optional<std::string> fault = checkpoint_fault(checkpoint);
    if (!fault) return checkpoint;
    log::warning("{} is damaged or not kbit's ({}); trying the one before", checkpoint.string(),
                 *fault);
  }
  throw error("{} has no intact checkpoint to resume from", folder.string())
      .cure("start again without --resume-from-checkpoint");
}

Checkpoints::Checkpoints(fs::path folder, int limit) : folder_(std::move(folder)), limit_(limit) {
  std::error_code failure;
  if (fs::create_directories(folder_, failure); failure) {
    throw error("cannot create {}: {}", folder_.string(), failure.message())
        .cure("check the path and its permissions");
  }
  lock_ = Descriptor::open(folder_, O_RDONLY);
  // Other failures come from file systems that have no locks.
  if (flock(lock_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    throw error("another run is writing to {}", folder_.string())
        .cure("wait for it, or choose another output folder");
  }
  std::set<fs::path> leftovers;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_)) {
    if (is_half_written(entry.path())) leftovers.insert(entry.path());
  }
  for (const fs::path& leftover : leftovers) fs::remove_all(leftover);
}

fs::path Checkpoints::save(std::int64_t step, std::int64_t best_step,
                           const std::function<void(const fs::path&)>& write) const {
  fs::path target = folder_ / checkpoint_name(step);
  // The one that is there may be the run's only checkpoint, so it stays until the new one is whole.
  const bool replaces = fs::exists(target);
  const fs::path fresh = target.string() + (replaces ? ".finished.tmp" : "");
  OutputFolder output(fresh, false);
  write(output.path());
  const std::set<fs::path> files(fs::recursive_directory_iterator(output.path()), {});
  Json manifest{{"format_version", kCheckpointVersion}};
  for (const fs::path& file : files) {
    if (fs::is_directory(file)) continue;
    manifest["files"][file.lexically_relative(output.path()).string()] = size_and_checksum(file);
  }
  write_json_file(output.path() / kManifestFile, manifest);
  output.commit();
  if (replaces) replace_checkpoint(target, fresh);

  // Later ones, which a resumed run has gone back from, are replaced as it reaches them.
  int kept = 0;
  for (const auto& [number, checkpoint] : checkpoints_in(folder_)) {
    if (limit_ > 0 && number <= step && ++kept > limit_ && number != best_step)
      remove_checkpoint(checkpoint);
  }
  return target;
}

void Checkpoints::remove_all() const {
  for (const auto& [step, checkpoint] : checkpoints_in(folder_)) remove_checkpoint(checkpoint);
}

}  // namespace kbit::train
