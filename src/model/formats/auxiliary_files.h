// The auxiliary files of a checkpoint: all but the weights and config.json.
#pragma once

#include "formats/repository.h"
#include "model/config.h"

namespace kbit {

/// Copies the tokenizer, the chat templates, the generation config and the licence.
void copy_auxiliary_files(const Repository& repository, const fs::path& folder);
/// Copies what only transformers reads: the processors' settings, and the model's own code.
void copy_files_for_transformers(const Repository& repository, const Config& config,
                                 const fs::path& folder);

}  // namespace kbit
