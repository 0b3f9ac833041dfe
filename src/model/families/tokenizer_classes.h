// The tokenizer classes of the families, for checkpoints whose tokenizer is no tokenizer.json.
#pragma once

#include <string>

#include "formats/repository.h"
#include "model/config.h"
#include "text/tokenizer/tokenizer_class.h"

namespace kbit {

/// Reads small files only, none of which need exist. Throws if the model needs a tokenizer class
/// that is not known.
text::TokenizerClass tokenizer_class_of(const Repository& repository);

/// A file of the model, or an empty object if it has none.
Config config_or_empty(const Repository& repository, const std::string& file);

/// 2 or 3 for ChatGLM2 and ChatGLM3, whose configs look alike, and 4 for GLM-4. `config` is
/// config.json, where the key `chatglm_version` overrides all other signs. Throws if there is none.
int chatglm_version(const Config& config, const Repository& repository);

// In each of these, `settings` is tokenizer_config.json.

/// The settings common to all tokenizer classes that wrap SentencePiece.
text::TokenizerClass sentencepiece_tokenizer_class(const Config& settings);
text::TokenizerClass baichuan_tokenizer_class(const Config& settings, const Repository& repository);
text::TokenizerClass chatglm_tokenizer_class(const Config& settings, const Repository& repository);

}  // namespace kbit
