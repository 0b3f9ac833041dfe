// What an adapter changes in a decoder. A tensor is trained if its Value has a gradient.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "kbit/tokenizer.h"
#include "nn/spec.h"
#include "ops/tape.h"

namespace kbit {

/// Adds `scale * (b · a · dropout(x) + bias)` to a module's output. For a table, x is one-hot.
struct Lora {
  /// [rank, inputs] and [outputs, rank], as PEFT has them.
  Value a;
  Value b;
  float scale = 1;
  float dropout = 0;
  /// Tells apart the masks of ranks that hold different inputs.
  int dropout_stream = 0;
  /// [1, outputs], or absent.
  Value bias;
  /// [1, outputs] for DoRA, or absent.
  Value magnitude;
  /// Whether `magnitude` is still to be set to the lengths of the rows, as in a new adapter.
  bool needs_magnitude = false;

  // Kept up to date by Decoder::refresh.

  /// For frozen, plain LoRA on matrices: the factors of each of the module's parts.
  std::vector<PackedLora> packed;
  /// Where `a` and `b` are frozen otherwise, their transposes, which suit a few tokens.
  Tensor a_transposed;
  Tensor b_transposed;
  /// For DoRA: the squared lengths of the base's rows, and 1 / the lengths of the adapted ones.
  Tensor base_squares;
  Tensor inverse_lengths;
};

/// What DoRA multiplies each output by.
Value dora_gain(Tape& tape, const Lora& lora);

struct ModuleAdapter {
  /// How many modules it covers, from its own on: 3 for a fused query, key and value, and 2 for a
  /// fused gate and up projection.
  int parts = 1;
  std::optional<Lora> lora;
  /// Take the place of the module's own, if present. A matrix is [outputs, inputs]; a bias or a
  /// norm's weight is one row, the latter as stored, without NormSpec::weight_offset.
  Value weight;
  Value bias;
  /// PEFT's trainable tokens: [tokens, width], in place of those rows of the embedding or the head.
  Value token_rows;
  std::vector<TokenId> tokens;
  /// The token of this rank's first row of the head.
  TokenId first_token = 0;

  bool is_plain_lora() const { return lora && !lora->magnitude && !lora->bias && !weight && !bias; }
};

using Adapter = std::map<ModuleId, ModuleAdapter>;

/// Consecutive rows of a batch that use the same adapter, which may be null.
struct AdapterSegment {
  const Adapter* adapter;
  std::int64_t first_row;
  std::int64_t rows;
};

/// Adds `rows` more rows to the end of `segments`.
void append_rows(std::vector<AdapterSegment>& segments, const Adapter* adapter, std::int64_t rows);

}  // namespace kbit
