#include "formats/weight_files.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "formats/file_checks.h"
#include "formats/pytorch/state_dict.h"

namespace kbit {
namespace {

struct WeightFormat {
  const char* single_file;
  const char* index_file;
  std::vector<StoredTensor> (*read)(const fs::path&);
};

// The formats are in transformers' order of preference.
constexpr std::array<WeightFormat, 2> kWeightFormats{{
    {"model.safetensors", "model.safetensors.index.json", read_safetensors},
    {"pytorch_model.bin", "pytorch_model.bin.index.json", pytorch::read_state_dict},
}};

using TensorsByName = std::map<std::string, StoredTensor>;
/// The names of the tensors in each shard.
using ShardIndex = std::map<std::string, std::set<std::string>>;

ShardIndex read_shard_index(const fs::path& path) {
  // base's Json has linear look-up, which is too slow here: an MoE model lists 100,000 tensors.
  const auto json =
      nlohmann::json::parse(read_file(path, 64'000'000), nullptr, /*allow_exceptions=*/false);
  const auto weight_map = json.find("weight_map");
  if (weight_map == json.end() || !weight_map->is_object() || weight_map->empty()) {
    throw error("{} {}", path.string(),
                json.is_discarded() ? "is not valid JSON" : "lists no tensors in a weight_map")
        .cure("{}", cure_for_damaged(path));
  }
  ShardIndex index;
  for (const auto& item : weight_map->items()) {
    const auto* shard = item.value().get_ptr<const std::string*>();
    if (shard == nullptr || !is_inner_path(*shard)) {
      throw error("{} puts tensor '{:.200}' in {:.200}, which is no file in the model's folder",
                  path.string(), item.key(),
                  item.value().is_primitive() ? item.value().dump() : "a list or an object")
          .cure("correct the index, or use another checkpoint");
    }
    index[*shard].insert(item.key());
  }
  return index;
}

void add_shard(const WeightFormat& format, const fs::path& path, std::set<std::string> listed,
               TensorsByName& tensors) {
  constexpr const char* kCure = "take the index and all shards from one version of the checkpoint";
  std::vector<std::string> unlisted;
  for (StoredTensor& tensor : format.read(path)) {
    if (listed.erase(tensor.name) == 0) unlisted.push_back(tensor.name);
    const auto [place, added] = tensors.try_emplace(tensor.name);
    if (!added) {
      throw error("tensor '{}' is in both {} and {}", tensor.name, place->second.path.string(),
                  path.string())
          .cure("{}", kCure);
    }
    place->second = std::move(tensor);
  }
  if (!listed.empty()) {
    throw error("{} lacks tensor '{}', which {} puts there", path.string(), *listed.begin(),
                format.index_file)
        .cure("{}", kCure);
  }
  // transformers loads these too, so checkpoints depend on it.
  if (!unlisted.empty()) {
    log::warning("{} holds tensors that the index does not list there ({}, such as '{}')",
                 path.string(), unlisted.size(), unlisted.front());
  }
}

TensorsByName read_shards(const Repository& repository, const WeightFormat& format) {
  ShardIndex index = read_shard_index(repository.require(format.index_file));
  // A missing shard is reported before any other is downloaded in vain.
  for (const auto& [shard, names] : index) {
    if (!repository.has(shard)) repository.require(shard);
  }
  TensorsByName tensors;
  for (auto& [shard, names] : index) {
    add_shard(format, repository.require(shard), std::move(names), tensors);
  }
  return tensors;
}

TensorsByName read_single_file(const Repository& repository, const WeightFormat& format) {
  TensorsByName tensors;
  for (StoredTensor& tensor : format.read(repository.require(format.single_file))) {
    StoredTensor& place = tensors[tensor.name];
    place = std::move(tensor);
  }
  return tensors;
}

}  // namespace

bool has_weights(const Repository& repository) {
  if (repository.is_gguf()) return true;
  return std::ranges::any_of(kWeightFormats, [&](const WeightFormat& format) {
    return repository.has(format.single_file) || repository.has(format.index_file);
  });
}

bool weights_are_local(const Repository& repository) {
  for (const WeightFormat& format : kWeightFormats) {
    if (repository.has(format.single_file)) return !repository.needs_download(format.single_file);
    if (!repository.has(format.index_file)) continue;
    return std::ranges::none_of(
        read_shard_index(repository.require(format.index_file)),
        [&](auto& shard) { return repository.needs_download(shard.first); });
  }
  return true;
}

std::map<std::string, StoredTensor> read_weights(const Repository& repository) {
  for (const WeightFormat& format : kWeightFormats) {
    if (repository.has(format.single_file)) return read_single_file(repository, format);
    if (repository.has(format.index_file)) return read_shards(repository, format);
  }
  try {
    // The repository's error explains best why the usual file is missing.
    repository.require(kWeightFormats.front().single_file);
  } catch (const Error& absence) {
    throw Error(absence.cause(),
                absence.cure() +
                    spell_options(" (inspect and bench need no weights with --load-format dummy)"));
  }
  return read_single_file(repository, kWeightFormats.front());
}

}  // namespace kbit
