// The kinds of block that GGUF can hold. layer.h says what mapping one involves.
#pragma once

#include "model/gguf/layer.h"
#include "nn/block_spec.h"

namespace kbit {

struct AttentionSpec;
struct GatedDeltaNetSpec;
struct Mamba2Spec;
struct MlaSpec;
struct MlpSpec;
struct MoeSpec;
struct ParallelMoeSpec;
struct PerLayerEmbeddingSpec;
struct PerLayerInputSpec;
struct ShortConvSpec;

/// The place that a block takes in one of llama.cpp's layers.
enum class GgufRole { token_mixer, mlp, other };

/// Calls `map_to_gguf` for the block's kind. Throws if there is none.
GgufRole map_block_to_gguf(const AnyBlockSpec& block, GgufLayer& layer);

GgufRole map_to_gguf(const AttentionSpec& attention, GgufLayer& layer);
GgufRole map_to_gguf(const GatedDeltaNetSpec& delta_net, GgufLayer& layer);
GgufRole map_to_gguf(const Mamba2Spec& mamba, GgufLayer& layer);
GgufRole map_to_gguf(const MlaSpec& mla, GgufLayer& layer);
GgufRole map_to_gguf(const MlpSpec& mlp, GgufLayer& layer);
GgufRole map_to_gguf(const MoeSpec& moe, GgufLayer& layer);
GgufRole map_to_gguf(const ParallelMoeSpec& block, GgufLayer& layer);
GgufRole map_to_gguf(const PerLayerEmbeddingSpec& embedding, GgufLayer& layer);
GgufRole map_to_gguf(const PerLayerInputSpec& input, GgufLayer& layer);
GgufRole map_to_gguf(const ShortConvSpec& conv, GgufLayer& layer);

}  // namespace kbit
