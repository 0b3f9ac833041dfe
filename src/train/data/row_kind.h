#pragma once

namespace kbit::train {

/// What a training method needs of each row, and what a Dataset then holds for it.
enum class RowKind {
  /// SFT: one example or more, whose answers are in the loss mask.
  answers,
  /// DPO: two examples, the chosen and then the rejected. Both start with the same prompt ids, and
  /// the loss mask covers all that follows those.
  pairs,
  /// KTO: an example as in `pairs`, with the label 1 if it is desirable and otherwise 0. A pair
  /// gives two of them.
  labelled_completions,
  /// GRPO, RLOO and distillation: the prompt's ids with an empty loss mask, and a PromptRow.
  prompts,
  /// Classifiers: the ids of a text or a chat with an empty loss mask, and its class as the label.
  classes,
  /// Reward models: two examples as in `pairs`. A pair that exceeds `max_length` is dropped, since
  /// the score is read at the last token.
  scored_pairs,
};

/// Returns how many consecutive examples belong together.
constexpr int group_size(RowKind kind) {
  return kind == RowKind::pairs || kind == RowKind::scored_pairs ? 2 : 1;
}

}  // namespace kbit::train
