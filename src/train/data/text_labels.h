#pragma once

#include "train/data/sample.h"
#include "train/data/tokens.h"

namespace kbit::train {

/// Tokenizes and labels a raw prompt, its completion and one EOS token. As in any raw prompt, the
/// text may contain special tokens.
Example label_text(const TextSample& sample, const text::Tokenizer& tokenizer,
                   const EndTokens& ends);

}  // namespace kbit::train
