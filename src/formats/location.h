// Resolves the name of a model to a place on this machine or on the hub.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/files.h"
#include "formats/hub/snapshot.h"

namespace kbit {

struct Location {
  /// See Repository::open for the arguments.
  static Location of(const std::string& name, const std::string& revision);

  /// A folder, or the id of a hub repository.
  std::string root;
  /// Null for a folder.
  std::shared_ptr<hub::Snapshot> snapshot;
  /// If the model is a GGUF file: the paths of its parts under `root`, in order.
  std::vector<std::string> gguf_parts;
};

}  // namespace kbit
