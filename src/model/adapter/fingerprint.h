// Identifies a base model, wherever it is stored and however it is quantized.
#pragma once

#include <string>
#include <vector>

#include "model/loading/plan.h"

namespace kbit {

/// A part that is empty is unknown, and is not compared: a plan without tensors has only its
/// config, and the first adapters recorded only the norms.
struct Fingerprint {
  /// If `is_resized`, the embedding and the head are an adapter's, and are left out.
  static Fingerprint of(const Config& config, const Architecture& architecture, LoadPlan plan,
                        bool is_resized);
  /// These read and write the keys of kbit_adapter.json.
  static Fingerprint read(const Config& file);
  void add_to(Json& file) const;

  /// How the model `in_use`, whose files are `repository`, differs from this one. Each is a phrase,
  /// such as "rope_theta was 10000.0 and is now 500000.0".
  std::vector<std::string> changes_in(const Fingerprint& in_use,
                                      const Repository& repository) const;

  /// A hash of the norms' weights, which are never quantized.
  std::string norms;
  /// config.json, without the keys that say how the weights are stored or where they came from.
  std::string config;
  /// A hash of a sample of every matrix. It is compared only between models of equal `storage`.
  std::string matrices;
  std::string storage;
  /// The signs of a sample of a few matrices, which quantizing leaves as they are or turns to 0.
  std::string signs;
  /// See Architecture::merged_adapters. Known only if `config` is.
  std::vector<std::string> merged_adapters;
};

}  // namespace kbit
