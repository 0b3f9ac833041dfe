#include "runtime/vocabulary.h"

#include <algorithm>

#include <fmt/core.h>

#include "model/families/tokenizer_classes.h"

namespace kbit {

std::shared_ptr<const text::Tokenizer> tokenizer_of(const Repository& repository) {
  return text::Tokenizer::load(repository, tokenizer_class_of(repository));
}

std::optional<std::string> first_token_difference(const text::Tokenizer& own,
                                                  const text::Tokenizer& wanted,
                                                  ComparedTokens compared) {
  for (TokenId id = 0; id < std::min(own.size(), wanted.size()); ++id) {
    const bool is_compared =
        compared == ComparedTokens::all || (own.is_ordinary(id) && wanted.is_ordinary(id));
    if (is_compared && own.spelling(id) != wanted.spelling(id))
      return fmt::format("its token {} is '{}', not '{}'", id, own.spelling(id),
                         wanted.spelling(id));
  }
  return std::nullopt;
}

}  // namespace kbit
