// The export of a model whose base is a GGUF file. The result is that file with other weights.
#pragma once

#include <vector>

#include "convert/gguf/file_types.h"
#include "formats/gguf/writer.h"
#include "model/gguf/model_file.h"
#include "runtime/opened_model.h"

namespace kbit {

/// Whether the adapter's tokenizer has an added token that the base's file lacks. Such a token may
/// take a spare row of the embedding, so the model's shapes do not show it.
bool adds_tokens_to_base(const OpenedModel& opened);

/// Adds the metadata of the base's file, with the chat templates and the EOS token that are now in
/// use. `type` is null if the tensors keep their types.
void describe_as_base(const OpenedModel& opened, int context, const GgufFileType* type,
                      gguf::Metadata& metadata);

/// Throws if llama.cpp would not find a tensor of `adapter` in `base`, which has fused it with
/// others.
void require_lora_targets_in(const GgufModelFile& base,
                             const std::vector<gguf::TensorInfo>& adapter);

}  // namespace kbit
