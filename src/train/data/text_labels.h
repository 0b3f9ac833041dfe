#pragma once

#include "train/data/sample.h"
#include "train/data/tokens.h"

namespace kbit::train {

/// The ids of a raw prompt, of its completion, and of one end token. As in any raw prompt, special
/// tokens may be spelled out.
Example label_text(const TextSample& sample, const text::Tokenizer& tokenizer,
                   const EndTokens& ends);

}  // namespace kbit::train
