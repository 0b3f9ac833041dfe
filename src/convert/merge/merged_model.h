#pragma once

#include "convert/merge/updates.h"
#include "model/config.h"
#include "model/loading/plan.h"

namespace kbit {

/// The config and plan of the merged model. They are the base's, except that an adapter can untie
/// the LM head from the embedding, and add biases to modules that had none.
struct MergedModel {
  /// `stored` says how each module is to be stored. Throws if no config can describe the result.
  MergedModel(const Config& base, const Repository& repository, LoadPlan stored,
              const Updates& updates);

  Config config;
  LoadPlan plan;
};

}  // namespace kbit
