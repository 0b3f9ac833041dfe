#include "train/data/text_labels.h"

namespace kbit::train {

Example label_text(const TextSample& sample, const text::Tokenizer& tokenizer,
                   const EndTokens& ends) {
  const std::string_view completion = ends.strip(sample.completion);
  const TokenIds prompt = tokenizer.encode(sample.prompt, false);
  const TokenIds whole = tokenizer.encode(sample.prompt + std::string(completion), false);
  const std::optional<TokenId> own_end = ends.ending(sample.completion);
  const TokenId end = own_end ? *own_end : ends.default_id();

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
