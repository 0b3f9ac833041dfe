// Compares the vocabularies of two models that read the same token ids.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "formats/repository.h"
#include "text/tokenizer/tokenizer.h"

namespace kbit {

std::shared_ptr<const text::Tokenizer> tokenizer_of(const Repository& repository);

enum class ComparedTokens { ordinary, all };

/// Describes the first id that both tokenizers have and spell differently, as "its token 5 is 'a',
/// not 'b'".
std::optional<std::string> first_token_difference(const text::Tokenizer& own,
                                                  const text::Tokenizer& wanted,
                                                  ComparedTokens compared);

}  // namespace kbit
