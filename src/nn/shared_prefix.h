#pragma once

#include <span>

#include "kbit/tokenizer.h"
#include "nn/spec.h"

namespace kbit {

/// How many leading tokens of `sequence`, up to `limit`, have the same activations as those of
/// `trunk`, for BatchBuilder::add_branch. That is their common prefix, unless their lengths give
/// them different LongRoPE frequencies.
int shared_prefix_length(const DecoderSpec& spec, std::span<const TokenId> trunk,
                         std::span<const TokenId> sequence, int limit);

}  // namespace kbit
