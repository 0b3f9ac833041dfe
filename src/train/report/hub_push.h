// Uploads a finished adapter or model to the Hugging Face Hub.
#pragma once

#include <set>
#include <string>

#include "base/files.h"
#include "kbit/publish.h"

namespace kbit {

/// Without `push_to_hub`, it does nothing.
class HubPush {
 public:
  /// Throws an Error if the package or the login is missing, if the id is invalid, or if the user
  /// may not write there. `output` is the folder or the file that gives the default name.
  HubPush(const PushOptions& options, const fs::path& output);

  bool is_wanted() const { return !repository_.empty(); }
  /// Creates the repository if needed, uploads the `names` in `folder` as one commit, and returns
  /// the repository's address.
  std::string upload(const fs::path& folder, const std::set<std::string>& names) const;

 private:
  /// "OWNER/NAME".
  std::string repository_;
  bool is_private_;
};

/// Returns the names of the entries in `folder`.
std::set<std::string> entry_names(const fs::path& folder);

}  // namespace kbit
