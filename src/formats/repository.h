// Locates a model's files: in a local folder, or on the Hugging Face hub through the hub cache.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

namespace kbit {

namespace hub {
class Snapshot;
}

/// The files of one model at one revision. Copies share their state, and threads may share a copy.
class Repository {
 public:
  /// `name` is a folder or, if there is no such folder, a hub id. `revision` is a branch, tag or
  /// commit; empty means `main`. Makes at most one request, so open a model once and pass it on.
  static Repository open(const std::string& name, const std::string& revision = "");

  /// Returns a view of this model in which `other` supplies the files that `is_replaced` selects.
  Repository overlaid_with(const Repository& other,
                           std::function<bool(std::string_view file)> is_replaced) const;
  bool is_overlaid(const std::string& file) const { return overlay_ && is_replaced_(file); }
  /// The model under an overlay, if this has one.
  std::optional<Repository> underneath() const;

  /// Returns the name that was passed to `open`.
  const std::string& name() const { return name_; }
  /// Returns the commit of a hub model, or nothing for a folder.
  std::optional<std::string> commit() const;

  /// The path of `file`, downloaded if need be, or nothing if the model has no such file. Throws
  /// if the model is known to have it and it cannot be fetched.
  std::optional<fs::path> find(const std::string& file) const;
  /// Works like `find`, but throws if the file does not exist.
  fs::path require(const std::string& file) const;
  /// Whether the model has `file`, without downloading it.
  bool has(const std::string& file) const;
  /// Whether `find` would download `file`.
  bool needs_download(const std::string& file) const;
  /// The names of the model's files as far as they are known, sorted. For messages.
  std::vector<std::string> files() const;
  /// Returns the paths of the model's files that are on this machine, including any that an overlay
  /// hides. A folder's other files, such as the user's own, are left out.
  std::vector<fs::path> local_paths() const;

 private:
  Repository(std::string name, std::shared_ptr<hub::Snapshot> snapshot);

  std::string name_;
  /// Null for a folder.
  std::shared_ptr<hub::Snapshot> snapshot_;
  std::shared_ptr<const Repository> overlay_;
  std::function<bool(std::string_view)> is_replaced_;
};

}  // namespace kbit
