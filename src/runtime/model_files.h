// Where the files of MODEL and of --adapter are.
#pragma once

#include <optional>
#include <string>

#include "formats/repository.h"
#include "kbit/tokenizer.h"
#include "model/adapter/base_check.h"

namespace kbit {

struct ModelFiles {
  /// `model` is a checkpoint, or an adapter that brings its base.
  static ModelFiles open(const std::string& model, const TokenizerOptions& options);
  /// Opens `adapter` on a base that is already open.
  static ModelFiles with_adapter(const Repository& base, const std::string& adapter);

  /// The local files of the base and of the adapter.
  std::vector<fs::path> paths() const;

  /// The model's name, as the user gave it.
  std::string name;
  /// The checkpoint, but with the adapter's tokenizer, chat template, generation config and
  /// embedding config where it has its own.
  Repository repository;
  std::optional<Repository> adapter;
  BaseChoice base_choice = BaseChoice::users;
};

/// Throws if the output folder of a model holds an adapter, which loading would apply on top of it.
void require_no_adapter_in(const fs::path& folder);

}  // namespace kbit
