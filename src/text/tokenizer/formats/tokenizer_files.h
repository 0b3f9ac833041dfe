#pragma once

#include <string>

#include "formats/repository.h"
#include "text/tokenizer/pipeline.h"
#include "text/tokenizer/tokenizer_class.h"

namespace kbit::text {

/// Whether the model has a tokenizer in files of its own, in any format. Downloads nothing.
bool has_tokenizer_files(const Repository& repository);
/// Whether the model has those, or is a GGUF file that has a tokenizer.
bool has_tokenizer(const Repository& repository);

/// Whether the model's only tokenizer file is tekken.json.
bool has_only_tekken(const Repository& repository);
/// Returns the chat template that such a file implies, or an empty string.
std::string chat_template_of_tekken(const Repository& repository);

/// Reads the files of the tokenizer class's format, and adds the tokens of the class and the
/// config.
Pipeline read_tokenizer_files(const Repository& repository, const TokenizerClass& tokenizer_class);

}  // namespace kbit::text
