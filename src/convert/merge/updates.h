// An adapter, seen as changes to the weights of a plan's modules.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "model/adapter/peft_adapter.h"

namespace kbit {

/// Adds `left · right` to a matrix whose rows are outputs, or to a table whose rows are tokens.
struct LowRankUpdate {
  /// Adds it to whole rows, from row `first` on.
  void add_to(std::span<float> rows, std::int64_t first) const;

  int rank = 0;
  std::int64_t cols = 0;
  /// [rows, rank], with the adapter's scale in it, and [rank, cols].
  std::vector<float> left;
  std::vector<float> right;
  /// For DoRA, the length that each output's weights are then given. Otherwise empty.
  std::vector<float> magnitude;
};

/// The rows that take the place of some tokens' own.
struct TokenRows {
  /// Into whole rows, from row `first` on.
  void copy_to(std::span<float> rows, std::int64_t first) const;

  std::vector<TokenId> tokens;
  std::vector<float> values;
};

class Updates {
 public:
  using Kind = AdapterTensor::Kind;

  /// `adapter` may be null, and must outlive this.
  explicit Updates(const AdapterPlan* adapter);

  /// Null if the module has no such tensor.
  const AdapterTensor* find(ModuleId module, Kind kind) const;
  bool changes_weight(ModuleId module) const {
    return find(module, Kind::weight) != nullptr || find(module, Kind::a) != nullptr ||
           find(module, Kind::token_rows) != nullptr;
  }
  /// Empty if the module has none.
  TokenRows token_rows(ModuleId module) const;
  /// Of rank 0 if the module has none.
  LowRankUpdate low_rank(const ModuleSpec& module);

 private:
  const std::vector<float>& values(const AdapterTensor& tensor);

  std::map<std::pair<ModuleId, Kind>, const AdapterTensor*> tensors_;
  /// Those of one layer, since all its experts share a tensor.
  std::map<const AdapterTensor*, std::vector<float>> values_;
};

}  // namespace kbit
