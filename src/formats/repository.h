// Gives access to a model's files: on this machine, or on the Hugging Face hub through the hub
// cache.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

namespace kbit {

namespace gguf {
class Reader;
}

/// The files of one model at one revision. Copies share their state, and threads may share a copy.
class Repository {
 public:
  /// `name` is a path or, if there is no such path, a hub id. `revision` is a branch, tag or
  /// commit; empty means `main`. Makes at most one request, so open a model once and pass it on.
  ///
  /// A GGUF model is named by its file or any part of it, also as `ORGANIZATION/NAME/FILE.gguf`;
  /// by a folder or hub id and a tag, as in `ORGANIZATION/NAME:Q4_K_M`; or by a folder or hub id
  /// that has no other weights. The files beside it do not belong to it.
  static Repository open(const std::string& name, const std::string& revision = "");

  /// Returns a view of this model in which `other` supplies the files that `is_replaced` selects.
  Repository overlaid_with(const Repository& other,
                           std::function<bool(std::string_view file)> is_replaced) const;
  bool is_overlaid(const std::string& file) const { return overlay_ && is_replaced_(file); }
  /// The model under an overlay, if this has one.
  std::optional<Repository> underneath() const;

  /// Returns the name that was passed to `open`.
  const std::string& name() const { return name_; }
  /// Returns a name that opens the same files from any working directory, given `commit()`.
  std::string absolute_name() const;
  /// Returns the commit of a hub model, or nothing for a local one.
  std::optional<std::string> commit() const;

  /// Whether the model is a GGUF file. It then has no other files than an overlay's.
  bool is_gguf() const;
  /// Returns the GGUF file, which the first call downloads and opens. Throws if it is damaged, or
  /// holds neither a model nor an adapter.
  const gguf::Reader& gguf() const;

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
  struct State;

  Repository(std::string name, std::shared_ptr<State> state);

  std::string name_;
  std::shared_ptr<State> state_;
  std::shared_ptr<const Repository> overlay_;
  std::function<bool(std::string_view)> is_replaced_;
};

}  // namespace kbit
