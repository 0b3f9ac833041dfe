#include "runtime/checkpoint_manifest.h"

#include <algorithm>
#include <cstring>
#include <set>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/random.h"
#include "base/strings.h"
#include "formats/file_checks.h"
#include "formats/staging.h"

namespace kbit::train {
namespace {

constexpr int kCheckpointVersion = 1;
constexpr std::string_view kCheckpointPrefix = "checkpoint-";

std::optional<std::int64_t> checkpoint_step(const fs::path& path) {
  const std::string name = path.filename().string();
  if (!name.starts_with(kCheckpointPrefix)) return {};
  return to_number<std::int64_t>(name.substr(kCheckpointPrefix.size()));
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

}  // namespace

std::map<std::int64_t, fs::path, std::greater<>> checkpoints_in(const fs::path& folder) {
  std::map<std::int64_t, fs::path, std::greater<>> found;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, absent)) {
    const std::optional<std::int64_t> step = checkpoint_step(entry.path());
    if (step && entry.is_directory()) found[*step] = entry.path();
  }
  return found;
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
    finish_publishing(checkpoint);
    require_known_version(checkpoint);
    const std::optional<std::string> fault = checkpoint_fault(checkpoint);
    if (!fault) return checkpoint;
    log::warning("{} is damaged or not kbit's ({}); trying the one before", checkpoint.string(),
                 *fault);
  }
  throw error("{} has no intact checkpoint to resume from", folder.string())
      .cure("start again without --resume-from-checkpoint");
}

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

void require_known_version(const fs::path& checkpoint) {
  Json version;
  try {
    version = read_json_object(checkpoint / kManifestFile).value("format_version", Json());
  } catch (const Error&) {
    // The manifest is damaged, which checkpoint_fault reports.
  }
  if (!version.is_number_integer() || version <= kCheckpointVersion) return;
  throw error("{} has the format_version {}, and this kbit reads up to {}", checkpoint.string(),
              version.dump(), kCheckpointVersion)
      .cure("update kbit");
}

void write_manifest(const fs::path& checkpoint) {
  const std::set<fs::path> files(fs::recursive_directory_iterator(checkpoint), {});
  Json manifest{{"format_version", kCheckpointVersion}};
  for (const fs::path& file : files) {
    if (fs::is_directory(file)) continue;
    manifest["files"][file.lexically_relative(checkpoint).string()] = size_and_checksum(file);
  }
  write_json_file(checkpoint / kManifestFile, manifest);
}

}  // namespace kbit::train
