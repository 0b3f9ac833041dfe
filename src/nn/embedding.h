#pragma once

#include "nn/mode.h"
#include "nn/parameters.h"

namespace kbit {

/// An embedding lookup, with whatever the adapter changes in it.
class Embedding {
 public:
  Embedding(const Parameters& parameters, ModuleId id);

  Value operator()(const Tensor& indices, const Mode& mode) const;

  /// The rows as the base model has them.
  Value base_rows(Tape& tape, const Tensor& indices) const;

 private:
  ModuleId id_;
  Tensor table_;
  /// Null unless the table is read from its file.
  const EmbeddingFile* file_ = nullptr;
};

}  // namespace kbit
