#pragma once

#include "model/loading/module_reader.h"
#include "nn/parameters.h"

namespace kbit {

/// Loads the plan's modules into a back end, one at a time: read, cast, quantize, shard, pack.
Parameters load_parameters(const LoadPlan& plan, Backend& backend);
/// Loads one module of the plan.
void load_module(const LoadPlan& plan, const ModulePlan& module, ModuleReader& reader,
                 Backend& backend, Parameters& parameters);

}  // namespace kbit
