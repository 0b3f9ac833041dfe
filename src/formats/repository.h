// Where a model's files come from: a folder, or the Hugging Face hub by way of its cache.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"
#include "kbit/doctor.h"

namespace kbit {

namespace hub {
class Snapshot;
}

/// The files of one model at one revision. Copies share their state, and threads may share a copy.
class Repository {
 public:
  /// An existing folder wins over a hub id of the same spelling. `revision` is a branch, tag or
  /// commit; empty means `main`. Makes at most one request, so open a model once and pass it on.
  static Repository open(const std::string& name_or_folder, const std::string& revision = "");

  /// This model, where `other` answers for the files that `is_replaced` picks.
  Repository overlaid_with(const Repository& other,
                           std::function<bool(std::string_view file)> is_replaced) const;
  bool is_overlaid(const std::string& file) const { return overlay_ && is_replaced_(file); }
  /// The model under an overlay, if this has one.
  std::optional<Repository> underneath() const;

  /// As it was given to `open`.
  const std::string& name() const { return name_; }
  /// Empty for a folder.
  std::optional<std::string> commit() const;

  /// The path of `file`, downloaded if need be, or nothing if the model has no such file. Throws
  /// if the model is known to have it and it cannot be fetched.
  std::optional<fs::path> find(const std::string& file) const;
  /// As `find`, but the file must exist.
  fs::path require(const std::string& file) const;
  /// Whether the model has `file`, without downloading it.
  bool has(const std::string& file) const;
  /// Whether `find` would download it.
  bool needs_download(const std::string& file) const;
  /// The names of the model's files as far as they are known, sorted. For messages.
  std::vector<std::string> files() const;
  /// The paths of those that are on this machine, with the ones that an overlay hides. A folder's
  /// other files, such as the user's own, are left out.
  std::vector<fs::path> local_paths() const;

 private:
  Repository(std::string name, std::shared_ptr<hub::Snapshot> snapshot);

  std::string name_;
  /// Null for a folder.
  std::shared_ptr<hub::Snapshot> snapshot_;
  std::shared_ptr<const Repository> overlay_;
  std::function<bool(std::string_view)> is_replaced_;
};

/// The folder that hub models are kept in, and which variable decided it.
Choice<std::string> hub_cache_folder();

}  // namespace kbit
