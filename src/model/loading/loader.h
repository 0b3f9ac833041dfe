#pragma once

#include "model/loading/module_reader.h"
#include "nn/parameters.h"

namespace kbit {

/// Runs the plan into a back end, one tensor at a time: read, cast, quantize, slice, pack.
Parameters load_parameters(const LoadPlan& plan, Backend& backend);
/// One module of it.
void load_module(const LoadPlan& plan, const ModulePlan& module, ModuleReader& reader,
                 Backend& backend, Parameters& parameters);

}  // namespace kbit
