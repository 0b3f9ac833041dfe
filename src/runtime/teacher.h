// The frozen model whose next-token distributions a student learns in distillation. Every rank
// holds all of it, on the student's device.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "model/loading/plan.h"
#include "nn/decoder.h"

namespace kbit::train {

class Teacher {
 public:
  /// `adapter` must have been prepared by `decoder`, and may be null.
  Teacher(std::unique_ptr<Decoder> decoder, std::shared_ptr<const Adapter> adapter,
          Compute compute);

  /// The memory of a teacher's weights, and of its part in a micro-batch of `tokens` on `kv_blocks`
  /// blocks, with `logit_rows` rows of logits at a time.
  static std::uint64_t bytes(const LoadPlan& plan, const Backend& backend, int tokens,
                             int kv_blocks, std::int64_t logit_rows);

  /// The last hidden states at the outputs of the student's batch, which must hold whole sequences
  /// that share no prefix, on at most `kv_blocks` blocks.
  Tensor hidden_states(Batch batch, int kv_blocks);
  /// The logits of the first `vocab_size` tokens. Any others only pad the LM head.
  Tensor logits(const Tensor& hidden, std::int64_t vocab_size) const;

 private:
  std::unique_ptr<Decoder> decoder_;
  std::shared_ptr<const Adapter> adapter_;
  Compute compute_;
  std::optional<DecoderCache> cache_;
};

}  // namespace kbit::train
