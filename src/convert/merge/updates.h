// An adapter, seen as changes to the weights of a plan's modules.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "model/adapter/peft_adapter.h"

namespace kbit {

/// The LoRA update `left · right`, for a matrix (rows are outputs) or an embedding (rows are
/// tokens).
struct LowRankUpdate {
  /// Adds the update to whole rows, from row `first` on.
  void add_to(std::span<float> rows, std::int64_t first) const;

  int rank = 0;
  std::int64_t cols = 0;
  /// `left` is [rows, rank] and includes the LoRA scale. `right` is [rank, cols].
  std::vector<float> left;
  std::vector<float> right;
  /// DoRA's magnitude: the norm that each output's weights are rescaled to. Empty without DoRA.
  std::vector<float> magnitude;
};

/// Trained rows that replace those of some tokens in an embedding or LM head.
struct TokenRows {
  /// Copies the replacements that fall within `rows`, which starts at row `first`.
  void copy_to(std::span<float> rows, std::int64_t first) const;

  std::vector<TokenId> tokens;
  std::vector<float> values;
};

class Updates {
 public:
  using Kind = AdapterTensor::Kind;

  /// `adapter` may be null, and must outlive this.
  explicit Updates(const AdapterPlan* adapter);

  /// Returns null if the module has no such tensor.
  const AdapterTensor* find(ModuleId module, Kind kind) const;
  bool changes_weight(ModuleId module) const {
    return find(module, Kind::weight) != nullptr || find(module, Kind::a) != nullptr ||
           find(module, Kind::token_rows) != nullptr;
  }
  /// The module's trained token rows, which may be none.
  TokenRows token_rows(ModuleId module) const;
  /// The module's LoRA update, which has rank 0 if there is none.
  LowRankUpdate low_rank(const ModuleSpec& module);

 private:
  const std::vector<float>& values(const AdapterTensor& tensor);

  std::map<std::pair<ModuleId, Kind>, const AdapterTensor*> tensors_;
  /// The values of the current layer's tensors, cached because all its experts share one tensor.
  std::map<const AdapterTensor*, std::vector<float>> values_;
};

}  // namespace kbit
