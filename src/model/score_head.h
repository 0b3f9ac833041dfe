// The head of transformers' `...ForSequenceClassification` models: a linear layer named `score`,
// without a bias, on the hidden state of one token. In a DecoderSpec it takes the LM head's place.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kbit/tokenizer.h"
#include "model/config.h"
#include "model/families/families.h"

namespace kbit {

inline constexpr const char* kScoreHeadPath = "score";

/// transformers' `problem_type`, which says whether the logits go through a softmax, a sigmoid or
/// nothing. A reward model is a regression with one output.
enum class ProblemType { single_label, multi_label, regression };

std::string_view name_of(ProblemType type);

struct ScoreHead {
  /// The form of the rows that kbit trained a head on. Any other head counts as trained on `text`.
  enum class Input { text, text_with_eos, chat };

  static constexpr int kMaxOutputs = 1 << 16;

  /// The head of the model that a config.json describes. Nothing for a language model.
  static std::optional<ScoreHead> of(const Config& config, const Family& family);
  /// Reads the keys that `to_json` writes. Without `id2label`, there are `outputs` labels, which
  /// have transformers' names: LABEL_0, LABEL_1 and so on.
  static ScoreHead read(const Config& keys, int outputs);

  /// `id2label`, `problem_type` and `pad_token_id` as config.json has them, and kbit's own keys.
  Json to_json() const;
  /// The config of the model that has this head in place of `base`'s own.
  Config applied_to(const Config& base, const Family& family) const;

  /// The tokens of `ids` up to the pooled one. As in transformers, that is the last token that is
  /// not the pad token, or else the first.
  std::span<const TokenId> pooled(std::span<const TokenId> ids) const;
  /// The softmax or the sigmoid of the logits. Empty for a regression.
  std::vector<float> probabilities(std::span<const float> logits) const;
  int outputs() const { return static_cast<int>(labels.size()); }

  /// The name of each output.
  std::vector<std::string> labels;
  ProblemType problem_type = ProblemType::single_label;
  std::optional<TokenId> pad_token_id;
  Input input = Input::text;
  /// Whether the checkpoint has no weights for it, so that an adapter must bring them.
  bool is_new = false;
  /// Whether it has one output that is not declared a regression. transformers' pipeline and vLLM
  /// then report that logit's sigmoid.
  bool has_sigmoid_score = false;
};

/// The key that stands for ScoreHead::is_new in a config. No saved checkpoint has it.
inline constexpr const char* kNewHeadKey = "kbit_new_head";

}  // namespace kbit
