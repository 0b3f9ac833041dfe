// Adapters that were trained after `resize_token_embeddings`. PEFT then saves the whole embedding
// and head with them, and those take the place of the base's own.
#pragma once

#include <map>
#include <optional>
#include <utility>

#include "formats/repository.h"
#include "model/loading/plan.h"

namespace kbit {

class VocabResize {
 public:
  /// Nothing if the adapter's vocabulary has the size of the base's.
  static std::optional<VocabResize> of(const Repository& adapter, const Architecture& base);

  const Repository& adapter() const { return adapter_; }
  /// The base's config, with the adapter's `vocab_size`.
  Config applied_to(const Config& base) const;
  /// Replaces the base's embedding and LM head by the adapter's.
  void apply_to(TensorIndex& base) const;

 private:
  VocabResize(Repository adapter, const Architecture& base)
      : adapter_(std::move(adapter)), family_(&base.family), is_tied_(base.spec.head.tied) {}

  Repository adapter_;
  const Family* family_;
  bool is_tied_;
  /// Whether the adapter has a score head, so that the base's LM head goes unused.
  bool has_score_head_ = false;
  std::int64_t rows_ = 0;
  std::map<ModuleName, StoredTensor> tables_;
};

}  // namespace kbit
