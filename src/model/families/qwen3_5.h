// What Qwen3.5 has in common with its mixtures of experts.
#pragma once

#include "model/families/families.h"

namespace kbit {

/// Layers of gated DeltaNet or gated attention, each followed by an MLP.
DecoderSpec describe_qwen3_5(const Config& config);
/// `names`, with Qwen3.5's paths for the modules of gated DeltaNet that it leaves out.
ModulePaths with_delta_net_names(ModulePaths names);

}  // namespace kbit
