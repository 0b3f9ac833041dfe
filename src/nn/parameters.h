#pragma once

#include <map>
#include <memory>
#include <set>

#include "base/files.h"
#include "dist/group.h"
#include "nn/adapter.h"

namespace kbit {

/// A table that stays in its file.
struct EmbeddingFile {
  std::shared_ptr<const MappedFile> file;
  HostMatrix rows;
};

/// A decoder's weights on their device.
struct Parameters {
  std::map<ModuleId, Weights> matrices;
  std::map<ModuleId, Norm> norms;
  std::map<ModuleId, Tensor> embeddings;
  /// For some of `tables`.
  std::map<ModuleId, EmbeddingFile> embedding_files;
  /// The matrices whose outputs the ranks must sum.
  std::set<ModuleId> row_parallel;
  /// Those that hold the rest. Set by the decoder.
  Group* ranks = nullptr;

  /// Null unless several ranks divide the module's inputs, so that their results must be added.
  Group* row_parallel_ranks(ModuleId module) const;
};

/// Computes what Lora keeps for its forward pass. Defined in adapter.cpp.
void refresh_adapter(Adapter& adapter, const Parameters& parameters);

}  // namespace kbit
