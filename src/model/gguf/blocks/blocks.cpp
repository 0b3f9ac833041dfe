#include "model/gguf/blocks/blocks.h"

#include "base/error.h"
#include "nn/blocks/attention.h"
#include "nn/blocks/gated_delta_net.h"
#include "nn/blocks/mamba2.h"
#include "nn/blocks/mla.h"
#include "nn/blocks/mlp.h"
#include "nn/blocks/moe.h"
#include "nn/blocks/parallel_moe.h"
#include "nn/blocks/per_layer_embedding.h"
#include "nn/blocks/short_conv.h"

namespace kbit {
namespace {

template <class Spec, class... Others>
GgufRole map_as_one_of(const AnyBlockSpec& block, GgufLayer& layer) {
  if (const Spec* spec = block.as<Spec>()) return map_to_gguf(*spec, layer);
  if constexpr (sizeof...(Others) > 0) {
    return map_as_one_of<Others...>(block, layer);
  } else {
    throw error("layer {} has a kind of block that kbit cannot export to GGUF", layer.index)
        .cure("{}", kMergeInstead);
  }
}

}  // namespace

GgufRole map_block_to_gguf(const AnyBlockSpec& block, GgufLayer& layer) {
  return map_as_one_of<AttentionSpec, GatedDeltaNetSpec, Mamba2Spec, MlaSpec, MlpSpec, MoeSpec,
                       ParallelMoeSpec, PerLayerEmbeddingSpec, PerLayerInputSpec, ShortConvSpec>(
      block, layer);
}

}  // namespace kbit
