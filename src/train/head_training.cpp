#include "train/head_training.h"

#include <algorithm>
#include <optional>

#include "base/log.h"
#include "base/strings.h"
#include "model/adapter/saved_head.h"

namespace kbit::train {
namespace {

bool some_row_ends_with(const Dataset& data, std::optional<TokenId> id) {
  return std::ranges::any_of(data.examples,
                             [&](const Example& example) { return example.ids.back() == id; });
}

/// PEFT saves no pad token, so transformers pools by that of the base's config unless its caller
/// gives one. This chooses one under which both ways agree, where that is possible.
std::optional<TokenId> choose_pad_token(const OpenedModel& opened, const text::Tokenizer& tokenizer,
                                        const Dataset& data) {
  const auto own = opened.architecture.family.text_config(opened.config).get<int>("pad_token_id");
  if (own && *own >= 0 && *own < tokenizer.size() && tokenizer.is_special(*own)) return own;
  // TRL's RewardTrainer makes this choice.
  const std::optional<TokenId> usual =
      tokenizer.pipeline().pad_id ? tokenizer.pipeline().pad_id : tokenizer.eos_id();
  // Without a pad token, transformers pools the very last one. No row ends with the BOS token.
  if (data.kind == RowKind::classes && some_row_ends_with(data, usual) &&
      !tokenizer.start_ids().empty())
    return tokenizer.start_ids().front();
  return usual;
}

ScoreHead::Input head_input_of(const TrainingData& data, const text::Tokenizer& tokenizer) {
  if (data.trains_chats) return ScoreHead::Input::chat;
  const bool has_eos = data.train.kind == RowKind::scored_pairs &&
                       some_row_ends_with(data.train, tokenizer.eos_id());
  return has_eos ? ScoreHead::Input::text_with_eos : ScoreHead::Input::text;
}

ScoreHead new_score_head(const OpenedModel& opened, const TrainingData& data) {
  if (const std::optional<ScoreHead>& own = opened.architecture.score_head) {
    const std::string other =
        fmt::format("a score head for {}, with {}", name_of(own->problem_type),
                    counted(own->outputs(), "output"));
    if (opened.adapter && has_score_head(read_adapter_tensors(*opened.adapter))) {
      throw error("the adapter {} has {}, which this --method cannot train", opened.adapter->name(),
                  other)
          .cure("start from its base, or from the result of `kbit merge`");
    }
    log::info("note: the model has {}, so a new one takes its place", other);
  }
  ScoreHead head{.labels = data.classes, .is_new = true};
  if (data.train.kind == RowKind::scored_pairs) {
    head.labels = {"LABEL_0"};
    head.problem_type = ProblemType::regression;
  }
  return head;
}

}  // namespace

std::vector<std::string> known_classes(const OpenedModel& opened) {
  const std::optional<ScoreHead>& head = opened.architecture.score_head;
  if (!head || head->problem_type != ProblemType::single_label) return {};
  return head->labels;
}

void choose_score_head(OpenedModel& opened, const text::Tokenizer& tokenizer,
                       const TrainingData& data) {
  const std::optional<ScoreHead>& own = opened.architecture.score_head;
  const bool suits = own && (data.train.kind == RowKind::classes ? !known_classes(opened).empty()
                                                                 : own->outputs() == 1);
  ScoreHead head = suits ? *own : new_score_head(opened, data);
  if (!head.pad_token_id) head.pad_token_id = choose_pad_token(opened, tokenizer, data.train);
  head.input = head_input_of(data, tokenizer);
  opened.set_score_head(head);
}

void mark_pooled_tokens(const ScoreHead& head, TrainingData& data) {
  for (Dataset* part : {&data.train, &data.held_out}) {
    for (Example& example : part->examples) {
      example.trained.assign(example.ids.size(), false);
      example.trained.at(head.pooled(example.ids).size() - 1) = true;
    }
  }
}

}  // namespace kbit::train
