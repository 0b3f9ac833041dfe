// Checks an adapter against the base model that it is about to be applied to.
#pragma once

#include <string>
#include <vector>

#include "model/adapter/peft_adapter.h"

namespace kbit {

/// Whether the base is the one that the adapter's config names, or one that the user gave.
enum class BaseChoice { adapters, users };

/// What a merged model lists for the adapter: its digest, and its lineage if it has one.
std::string merged_entry(const AdapterPlan& plan, const AdapterBase& recorded);

/// Throws if the adapter is already merged into the base, or if the base that its config names has
/// changed. Returns a warning for each other difference from the recorded base. `in_use` is what an
/// adapter that was trained now would record, and `files` are that base's.
std::vector<std::string> check_base(const Repository& adapter, const AdapterPlan& plan,
                                    BaseChoice choice, const AdapterBase& in_use,
                                    const Repository& files);

/// Throws if merging would be wrong, because a quantizer has rescaled one of the two bases.
void require_mergeable_base(const AdapterBase& recorded, const AdapterBase& in_use,
                            bool into_original);

}  // namespace kbit
