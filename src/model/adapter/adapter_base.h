// What an adapter records of the model that it was trained on.
#pragma once

#include <optional>
#include <string>

#include "formats/repository.h"
#include "kbit/model.h"

namespace kbit {

struct AdapterBase {
  static AdapterBase read(const Repository& adapter);
  /// Writes `weights`, for which PEFT's config has no place, to a file of their own.
  void save_weight_options(const fs::path& folder) const;

  /// `given`, with `weights` as its defaults unless it asks for another format.
  LoadOptions as_defaults_for(LoadOptions given) const;

  std::string name;
  std::string revision;
  /// Those of the loading options that decided the weights. PEFT does not record them.
  std::optional<LoadOptions> weights;
};

}  // namespace kbit
