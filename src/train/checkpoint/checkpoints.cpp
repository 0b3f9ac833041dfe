#include "train/checkpoint/checkpoints.h"

#include <algorithm>
#include <set>
#include <utility>

#include <fnmatch.h>

#include "base/error.h"
#include "formats/staging.h"
#include "train/checkpoint/run_state.h"
#include "train/report/tensorboard.h"

namespace kbit::train {
namespace {

/// The checkpoint is renamed first, so that a partly deleted one is never found.
void remove_checkpoint(const fs::path& checkpoint) {
  const fs::path doomed = checkpoint.string() + ".removing.tmp";
  fs::rename(checkpoint, doomed);
  fs::remove_all(doomed);
}

/// Whether `path` is a temporary of a killed run. The eight wildcards stand for "incoming"
/// (Staging), "removing" (above) or the hex digits of an AtomicFile.
bool is_half_written(const fs::path& path) {
  const auto matches = [&](const char* pattern) {
    return fnmatch(pattern, path.filename().c_str(), 0) == 0;
  };
  return matches("checkpoint-[0-9]*.????????.tmp") || matches("trainer_state.json.????????.tmp");
}

}  // namespace

std::set<std::string> checkpoint_names(const fs::path& folder) {
  std::set<std::string> names;
  for (const auto& [step, checkpoint] : checkpoints_in(folder)) names.insert(checkpoint.filename());
  return names;
}

void require_known_versions(const fs::path& folder) {
  for (const auto& [step, checkpoint] : checkpoints_in(folder)) require_known_version(checkpoint);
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
    return is_half_written(path) || path.filename() == kInnerStaging ||
           (path.filename() == kEventFolder && fs::is_directory(path));
  };
  return !fs::exists(folder) || std::all_of(fs::directory_iterator(folder), {}, is_leftover);
}

Checkpoints::Checkpoints(fs::path folder, int limit) : folder_(std::move(folder)), limit_(limit) {
  std::error_code failure;
  if (fs::create_directories(folder_, failure); failure) {
    throw error("cannot create {}: {}", folder_.string(), failure.message())
        .cure("check the path and its permissions");
  }
  for (const auto& [step, checkpoint] : checkpoints_in(folder_)) finish_publishing(checkpoint);
  std::set<fs::path> leftovers;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_)) {
    if (is_half_written(entry.path())) leftovers.insert(entry.path());
  }
  for (const fs::path& leftover : leftovers) fs::remove_all(leftover);
}

fs::path Checkpoints::save(std::int64_t step, std::int64_t best_step,
                           const std::function<void(const fs::path&)>& write) const {
  fs::path target = folder_ / checkpoint_name(step);
  // An existing checkpoint of this step may be the run's only one, so it is replaced atomically.
  Staging output(target);
  write(output.path());
  write_manifest(output.path());
  output.publish_folder(output.names_in_target());

  // Checkpoints after `step` (a run resumed from an earlier one) are replaced as it reaches them.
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
