// What an adapter changes in one module. A tensor is trained if its Value requires a gradient.
#pragma once

#include <optional>
#include <vector>

#include "kbit/tokenizer.h"
#include "ops/tape.h"

namespace kbit {

/// LoRA (Hu et al. 2021) adds `scale * (b · a · dropout(x) + bias)` to a module's output. For an
/// embedding, x is one-hot. DoRA (Liu et al. 2024) then rescales each output, so that its row of
/// the adapted weight has the L2 norm `magnitude`.
struct Lora {
  /// [rank, inputs] and [outputs, rank], as PEFT has them.
  Value a;
  Value b;
  float scale = 1;
  float dropout = 0;
  /// Gives each rank of a row-parallel layer its own dropout mask.
  int dropout_stream = 0;
  /// [1, outputs], or absent.
  Value bias;
  /// [1, outputs] for DoRA, or absent.
  Value magnitude;
  /// Whether `magnitude` is still to be initialized to the rows' norms, as in a new adapter.
  bool needs_magnitude = false;

  // Decoder::prepare derives the rest.

  /// For frozen, plain LoRA on a linear module: the factors for each of its projections.
  std::vector<PackedLora> packed;
  /// Where `a` or `b` is frozen but not packed, its transpose, which is faster for a few tokens.
  Tensor a_transposed;
  Tensor b_transposed;
  /// For DoRA: the squared norms of the base weight's rows, and 1 / the norms of the adapted ones.
  Tensor base_squared_norms;
  Tensor inverse_norms;
  /// Multiplies `bias`. A scale on the logits is applied to the LM head's input, which reaches
  /// every term but this one.
  float bias_gain = 1;
};

struct ModuleAdapter {
  /// How many projections it covers, from its own on: 3 for a fused QKV, and 2 for a fused gate and
  /// up projection.
  int parts = 1;
  std::optional<Lora> lora;
  /// PEFT's `modules_to_save`: these replace the module's own, if present. A matrix is [outputs,
  /// inputs]. A bias is one row, and so is a norm's weight, which excludes the weight offset.
  Value weight;
  Value bias;
  /// PEFT's trainable tokens: [tokens, width], replacing those rows of the embedding or the head.
  Value token_rows;
  std::vector<TokenId> tokens;
  /// The token id of the first row in this rank's shard of the head.
  TokenId first_token = 0;
  /// Decoder::prepare gives the first adapted expert of a layer the factors of all its experts for
  /// this module, unless the adapter does more to one of them than plain LoRA.
  std::vector<ExpertLora> all_experts;

  bool is_plain_lora() const { return lora && !lora->magnitude && !lora->bias && !weight && !bias; }
};

}  // namespace kbit
