#include "train/data/text_labels.h"

#include "base/strings.h"

namespace kbit::train {

Example label_text(const TextSample& sample, const text::Tokenizer& tokenizer,
                   const EndTokens& ends) {
  const std::string_view completion = ends.strip(sample.completion);
  const TokenIds prompt = tokenizer.encode(sample.prompt, false);
  const TokenIds whole = tokenizer.encode(sample.prompt + std::string(completion), false);
  const std::string_view own_end =
      trim(std::string_view(sample.completion).substr(completion.size()));
  const TokenId end = own_end.empty() ? ends.usual() : *tokenizer.id_of(own_end);

  Example example;
  if (!starts_with(whole, tokenizer.start_ids())) {
    extend(example, tokenizer.start_ids(), sample.trains_prompt || prompt.empty());
  }
  if (sample.trains_prompt || starts_with(whole, prompt)) {
    const size_t untrained = sample.trains_prompt ? 0 : prompt.size();
    extend(example, std::span(whole).first(untrained), false);
    extend(example, std::span(whole).subspan(untrained), true);
  } else {
    extend(example, prompt, false);
    extend(example, encode_continuation(tokenizer, completion, 0), true);
  }
  extend(example, {&end, 1}, true);
  return example;
}

}  // namespace kbit::train
