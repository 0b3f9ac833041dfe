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
  /// `adapter` on a base that is open already.
  static ModelFiles with_adapter(const Repository& base, const std::string& adapter);

  /// Those of the base and of the adapter that are on this machine.
  std::vector<fs::path> paths() const;

  /// As it was given.
  std::string name;
  /// The checkpoint, but with the adapter's tokenizer, chat template and generation config where it
  /// has its own.
  Repository repository;
  std::optional<Repository> adapter;
  BaseChoice base_choice = BaseChoice::users;
};

/// For a folder that a model is to be written to. An adapter there would be applied on top of it.
void require_no_adapter_in(const fs::path& folder);

}  // namespace kbit
