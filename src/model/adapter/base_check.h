// The one check of an adapter against the base that it is about to be applied to.
#pragma once

#include <string>
#include <vector>

#include "model/adapter/peft_adapter.h"

namespace kbit {

/// Who chose the base: the adapter, which brought it, or the user, who named it.
enum class BaseChoice { adapters, users };

/// What a merged model lists for the adapter: its digest, and its lineage if it has one.
std::string merged_entry(const AdapterPlan& plan, const AdapterBase& recorded);

struct BaseCheck {
  /// Throws if the adapter is merged into the base already, or if the base that it brought has
  /// changed. Returns a warning for each other way in which the base is not the recorded one.
  std::vector<std::string> run(const Repository& adapter, const AdapterPlan& plan,
                               BaseChoice choice) const;

  /// What an adapter that was trained now would record.
  AdapterBase in_use;
  const Repository& files;
};

}  // namespace kbit
