#include "text/tokenizer/formats/tokenizer_files.h"

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "base/files.h"
#include "base/strings.h"
#include "text/tokenizer/formats/byte_formats.h"
#include "text/tokenizer/formats/gguf_tokenizer.h"
#include "text/tokenizer/formats/sentencepiece.h"
#include "text/tokenizer/formats/tekken.h"
#include "text/tokenizer/formats/tokenizer_config.h"
#include "text/tokenizer/formats/tokenizer_json.h"

namespace kbit::text {
namespace {

/// Passes the content of a file to `read`, and adds the file's name to its errors.
template <class Read>
auto read_named(const Repository& repository, const std::string& name, const Read& read) {
  const fs::path path = repository.require(name);
  const MappedFile file(path);
  require_at_most(file.bytes().size(), kMaxFileBytes, path.string());
  try {
    return read(as_chars(file.bytes()));
  } catch (const Error& failure) {
    throw Error(fmt::format("in {}, {}", path.string(), failure.cause()), failure.cure());
  }
}

Pipeline pipeline_of_class(Bpe bpe, const TokenizerClass& tokenizer_class) {
  Pipeline pipeline = byte_level_pipeline(std::move(bpe), tokenizer_class.split_pattern,
                                          tokenizer_class.prepend_scheme);
  if (tokenizer_class.normal_form)
    pipeline.normalizers = {unicode_normalizer(*tokenizer_class.normal_form)};
  return pipeline;
}

bool has_usual_tokenizer_file(const Repository& repository) {
  return repository.has("tokenizer.json") || repository.has("tokenizer.model") ||
         repository.has("vocab.json");
}

Pipeline read_format(const Repository& repository, const TokenizerClass& tokenizer_class) {
  using enum TokenizerClass::Format;
  if (!has_tokenizer_files(repository)) {
    if (const auto tokenizer = GgufTokenizer::of(repository)) return tokenizer->pipeline();
    if (repository.is_gguf()) {
      throw error("{} has no tokenizer, since it lacks tokenizer.ggml.tokens", repository.name())
          .cure("{}", gguf::kConvertAgain);
    }
    throw error("{} has no tokenizer.json, tokenizer.model or vocab.json", repository.name())
        .cure("add the tokenizer files of the model that it was made from");
  }
  if (tokenizer_class.format == tekken) return read_named(repository, kTekkenFile, read_tekken);
  if (tokenizer_class.format == sentencepiece) {
    return read_named(repository, "tokenizer.model", [&](std::string_view content) {
      return read_sentencepiece(content, tokenizer_class.prepend_scheme);
    });
  }
  if (tokenizer_class.format == tiktoken) {
    return pipeline_of_class(read_named(repository, "tokenizer.model", read_tiktoken),
                             tokenizer_class);
  }
  if (tokenizer_class.format == vocab_and_merges) {
    Vocabulary vocabulary = read_named(repository, "vocab.json", read_vocab_json);
    const auto read = [&](std::string_view content) {
      return read_merges_txt(content, std::move(vocabulary));
    };
    return pipeline_of_class(read_named(repository, "merges.txt", read), tokenizer_class);
  }
  return read_named(repository, "tokenizer.json", read_tokenizer_json);
}

}  // namespace

bool has_tokenizer_files(const Repository& repository) {
  return has_usual_tokenizer_file(repository) || repository.has(kTekkenFile);
}

bool has_only_tekken(const Repository& repository) {
  return !has_usual_tokenizer_file(repository) && repository.has(kTekkenFile);
}

std::string chat_template_of_tekken(const Repository& repository) {
  return read_named(repository, kTekkenFile, tekken_chat_template);
}

bool has_tokenizer(const Repository& repository) {
  return has_tokenizer_files(repository) || GgufTokenizer::of(repository);
}

Pipeline read_tokenizer_files(const Repository& repository, const TokenizerClass& tokenizer_class) {
  Pipeline pipeline = read_format(repository, tokenizer_class);
  const Vocabulary& vocabulary = pipeline.bpe.vocabulary();
  // Extra tokens are added before the config's to get their ids, and again after to keep their
  // flags.
  TokenId next = vocabulary.size();
  for (const AddedToken& token : tokenizer_class.extra_tokens)
    pipeline.added_tokens.put(token, next++);
  TokenizerConfig(repository, tokenizer_class).apply(pipeline);
  for (const AddedToken& token : tokenizer_class.extra_tokens)
    pipeline.added_tokens.add(token, vocabulary);

  for (const TokenId id : tokenizer_class.special_ids) {
    if (vocabulary.spelling(id).empty()) {
      throw error("the chat format of {} needs the id {}, which has no token", repository.name(),
                  id)
          .cure("check that its tokenizer and its configs belong together");
    }
    pipeline.special_ids.push_back(id);
  }
  const auto append = [&](const std::vector<std::string>& tokens, std::vector<TokenId>& ids) {
    for (const std::string& token : tokens) {
      const std::optional<TokenId> id = pipeline.added_tokens.id_of(token);
      KBIT_CHECK(id.has_value());
      ids.push_back(*id);
    }
  };
  append(tokenizer_class.start_tokens, pipeline.start_ids);
  append(tokenizer_class.stop_tokens, pipeline.stop_ids);
  if (pipeline.eos_id && std::ranges::count(pipeline.stop_ids, *pipeline.eos_id) == 0)
    pipeline.stop_ids.push_back(*pipeline.eos_id);
  return pipeline;
}

}  // namespace kbit::text
