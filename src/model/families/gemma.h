// What the generations of Gemma, and the models that follow their layout, have in common.
#pragma once

#include "model/families/families.h"

namespace kbit {

/// Llama's layers without RoPE, with scaled embeddings, sandwich norms and a softcap on the logits.
/// Unless `layer_types` says otherwise, all layers slide but the last of every `pattern`.
DecoderSpec describe_gemma_layers(const Config& config, int pattern);

/// The paths of the sandwich norms.
ModulePaths gemma_names();

}  // namespace kbit
