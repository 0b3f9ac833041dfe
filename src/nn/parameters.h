#pragma once

#include <map>
#include <memory>
#include <set>
#include <vector>

#include "backend/recurrent.h"
#include "base/files.h"
#include "base/range.h"
#include "dist/group.h"
#include "nn/adapter.h"

namespace kbit {

/// An embedding table that stays in its checkpoint file.
struct EmbeddingFile {
  std::shared_ptr<const MappedFile> file;
  HostMatrix rows;
  /// A dummy table has no file, and this owns its rows instead.
  std::shared_ptr<const void> dummy;
  /// A quantized table has this in place of `rows`.
  std::shared_ptr<const quant::QuantizedSource> quantized;
};

/// Where one rank's channels of a sharded norm lie among all of them.
struct NormShard {
  Range own;
  std::int64_t channels = 0;
  /// The number of channels that are normalized together.
  std::int64_t group_size = 0;
  /// Whether some group is divided among ranks, so that they must exchange their values.
  bool splits_groups = false;
  /// Whether a lower rank holds the same channels, as happens with more ranks than KV heads.
  bool is_copy = false;
};

/// MLA's up projection, as the groups of `grouped_linear`: one for each head.
struct AbsorbedHeads {
  /// The transposes of the key rows, each [latent size, key size].
  std::vector<std::vector<Weights>> keys;
  /// Each is [value size, latent size].
  std::vector<std::vector<Weights>> values;
};

/// A decoder's weights on their device.
struct Parameters {
  Backend* backend = nullptr;
  std::map<ModuleId, Weights> matrices;
  std::map<ModuleId, AbsorbedHeads> absorbed;
  /// The `choices` of those groups, which grow with the batch. All layers share them.
  std::shared_ptr<Tensor> head_numbers = std::make_shared<Tensor>();
  std::map<ModuleId, Norm> norms;
  std::map<ModuleId, NormShard> norm_shards;
  /// Each is one row of float32.
  std::map<ModuleId, Tensor> raw;
  std::map<ModuleId, ConvParams> convolutions;
  std::map<ModuleId, Tensor> embeddings;
  /// The files of those `embeddings` that are not resident. Their entries in `embeddings` are
  /// absent tensors, unless the device has host memory and the table is not quantized.
  std::map<ModuleId, EmbeddingFile> embedding_files;
  /// The matrices whose outputs the ranks must sum.
  std::set<ModuleId> row_parallel;
  /// The tensor-parallel ranks, which hold the other shards. The decoder sets this.
  Group* ranks = nullptr;

  /// Null unless the module is row-parallel, so that the ranks must sum their results.
  Group* row_parallel_ranks(ModuleId module) const {
    return ranks != nullptr && ranks->size() > 1 && row_parallel.contains(module) ? ranks : nullptr;
  }
};

/// Computes the derived members of each Lora. It is defined in adapter.cpp.
void prepare_adapter(Adapter& adapter, const Parameters& parameters);

}  // namespace kbit
