// What an adapter records of the model that it was trained on.
#pragma once

#include <optional>
#include <string>

#include "formats/repository.h"
#include "kbit/model.h"

namespace kbit {

struct AdapterBase {
  static AdapterBase read(const Repository& adapter);
  /// Writes what PEFT's config has no place for to a file of its own.
  void save_options(const fs::path& folder) const;

  /// `given`, with `weights` as its defaults unless it asks for another format.
  LoadOptions as_defaults_for(LoadOptions given) const;
  /// The recorded variables of the chat template, updated with `given`.
  std::string template_kwargs_with(const std::string& given) const;

  std::string name;
  std::string revision;
  /// Those of the loading options that decided the weights. PEFT does not record them.
  std::optional<LoadOptions> weights;
  /// JSON, or empty.
  std::string chat_template_kwargs;
};

}  // namespace kbit
