#include "formats/output.h"

#include <algorithm>
#include <cstdio>
#include <utility>

#include <fmt/ranges.h>
#include <unistd.h>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/log.h"
#include "formats/result_files.h"

namespace kbit {
namespace {

/// Whether `input`, or a link on the way to it, is `entry` or lies inside it.
bool leads_through(fs::path input, const fs::path& entry) {
  constexpr int kMaxLinks = 40;
  std::error_code failure;
  for (int links = 0; links < kMaxLinks && !input.empty() && !entry.empty(); ++links) {
    input = fs::weakly_canonical(fs::absolute(input).parent_path(), failure) / input.filename();
    if (std::ranges::mismatch(entry, input).in1 == entry.end()) return true;
    if (!fs::is_symlink(input, failure)) break;
    input = input.parent_path() / fs::read_symlink(input, failure);
  }
  return false;
}

void require_no_input(const fs::path& entry, const Inputs& inputs) {
  for (const fs::path& input : inputs) {
    if (!leads_through(input, entry)) continue;
    throw error("the output would replace {}, which is an input ({})", entry.string(),
                input.string())
        .cure("choose another output");
  }
}

fs::path checked_name(const fs::path& target) {
  if (target.empty()) throw error("the output's name is empty").cure("give a path");
  return target;
}

fs::path checked_file(const fs::path& target) {
  std::error_code absent;
  if (fs::exists(checked_name(target), absent) && !fs::is_regular_file(target, absent))
    throw error("{} is a folder or a device", target.string()).cure("give the name of a file");
  return target;
}

bool are_same_files(const fs::path& a, const fs::path& b) {
  std::error_code absent;
  return fs::is_regular_file(a, absent) && fs::is_regular_file(b, absent) &&
         std::ranges::equal(MappedFile(a).bytes(), MappedFile(b).bytes());
}

void set_aside(const fs::path& entry) {
  fs::path kept = entry.string() + ".old";
  for (int number = 2; fs::exists(fs::symlink_status(kept)); ++number)
    kept = fmt::format("{}.old{}", entry.string(), number);
  fs::rename(entry, kept);
  log::warning("{} was in the way, and is now {}", entry.string(), kept.filename().string());
}

}  // namespace

OutputFolder::OutputFolder(const fs::path& target, bool overwrite, const Inputs& inputs,
                           std::set<std::string> other_files)
    : staging_(checked_name(target)), overwrite_(overwrite), other_files_(std::move(other_files)) {
  const std::set<std::string> names = staging_.names_in_target();
  const std::set<std::string> earlier = earlier_result(names);
  for (const std::string& name : names) {
    if (earlier.contains(name) || is_model_file_name(name) || other_files_.contains(name))
      require_no_input(staging_.target() / name, inputs);
  }
  check_target();
}

std::set<std::string> OutputFolder::check_target() const {
  const fs::path& target = staging_.target();
  std::error_code absent;
  if (!fs::exists(fs::symlink_status(target, absent))) return {};
  if (!fs::is_directory(target, absent)) {
    throw error("{} exists and is not a folder", target.string())
        .cure("choose another output folder");
  }
  if (access(target.c_str(), W_OK) != 0)
    throw system_error("cannot write to {}", target.string()).cure("check its permissions");
  std::set<std::string> names = staging_.names_in_target();
  if (!overwrite_ && !names.empty()) {
    throw error("{} exists and is not empty", target.string())
        .cure("choose another output folder, or add --overwrite");
  }
  return names;
}

std::set<std::string> OutputFolder::earlier_result(const std::set<std::string>& names) const {
  std::set<std::string> files = result_files(staging_.target(), names);
  if (files.empty()) return {};
  std::ranges::set_intersection(names, other_files_, std::inserter(files, files.end()));
  return files;
}

void OutputFolder::commit(const std::set<std::string>& also_replaced) {
  const InterruptHold hold;
  const fs::path& target = staging_.target();
  // The target is checked again, since the work may have taken hours.
  const std::set<std::string> names = check_target();
  const std::set<std::string> earlier = earlier_result(names);
  std::set<std::string> replaced = earlier;
  for (const std::string& name : names) {
    if (earlier.contains(name)) continue;
    if (also_replaced.contains(name) || are_same_files(target / name, path() / name)) {
      replaced.insert(name);
    } else if (fs::exists(path() / name) || is_model_file_name(name)) {
      set_aside(target / name);
    }
  }
  staging_.publish_folder(replaced);
  if (!earlier.empty()) log::info("replaced in {}: {}", target.string(), fmt::join(replaced, ", "));
}

OutputFile::OutputFile(const fs::path& target, bool overwrite, const Inputs& inputs)
    : staging_(checked_file(target)), overwrite_(overwrite) {
  std::error_code dangling;
  require_no_input(staging_.target(), inputs);
  require_no_input(fs::weakly_canonical(target, dangling), inputs);
  check_target();
}

void OutputFile::check_target() const {
  std::error_code absent;
  if (overwrite_ || fs::file_size(staging_.target(), absent) == 0 || absent) return;
  throw error("{} exists", staging_.target().string())
      .cure("choose another name, or add --overwrite");
}

void OutputFile::commit() {
  check_target();
  if (std::rename(path().c_str(), staging_.target().c_str()) != 0)
    throw system_error("cannot write {}", staging_.target().string());
}

}  // namespace kbit
