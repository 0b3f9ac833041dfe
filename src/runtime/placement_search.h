// Chooses what a GPU leaves in host memory, if a model does not fit the card.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "model/loading/memory_plan.h"
#include "runtime/opened_model.h"

namespace kbit {

/// The placement that the options ask for, which is whole on the GPU if they are not given.
Placement requested_placement(const PlacementOptions& options, const DecoderSpec& spec);

/// The placements that the options allow, each with more on the host than the one before. Experts
/// go first, since a token reads only a few of them, and then whole layers.
std::vector<Placement> allowed_placements(const PlacementOptions& options, const DecoderSpec& spec);
/// As above, but there is no choice on a CPU, with several ranks, or once the weights are loaded.
std::vector<Placement> allowed_placements(const OpenedModel& model);

/// Returns the first of `count` numbers that `fits`, or `count` if none does. Every number after
/// one that fits should fit too.
size_t first_fitting(size_t count, const std::function<bool(size_t)>& fits);

/// The part of a GPU's budget that an automatic placement fills, if it can. The rest is left for
/// what estimates miss, such as fragmentation.
Choice<std::uint64_t> with_headroom(Choice<std::uint64_t> budget);

/// `plan_memory` under both of the model's budgets.
MemoryPlan plan_inference(const OpenedModel& model, const LoadPlan& plan,
                          const LoadOptions& options);

/// Sets `model.placement` for inference. A model that runs on the GPU alone stays there, even with
/// a shortened context. If nothing fits, the placement is the one that shows best what is missing.
void place_for_inference(OpenedModel& model);

}  // namespace kbit
