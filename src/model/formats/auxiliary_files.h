// The auxiliary files of a checkpoint: all but the weights and config.json.
#pragma once

#include <map>
#include <string>

#include "formats/repository.h"
#include "model/config.h"

namespace kbit {

/// Copies the tokenizer, the chat templates, the generation config and the licence. What a GGUF
/// file has in its keys is written in transformers' formats.
void copy_auxiliary_files(const Repository& repository, const fs::path& folder);
/// Writes each template, by its name, to the file where transformers looks for it.
void write_chat_templates(const std::map<std::string, std::string>& sources,
                          const fs::path& folder);
/// Copies sentence-transformers' files, if the model has any.
void copy_embedding_config(const Repository& repository, const fs::path& folder);
/// Copies what only transformers reads: the processors' settings, and the model's own code.
void copy_files_for_transformers(const Repository& repository, const Config& config,
                                 const fs::path& folder);

}  // namespace kbit
