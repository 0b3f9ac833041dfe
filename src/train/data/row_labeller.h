// Tokenizes and labels one row, as its kind demands.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "train/data/chat_labels.h"
#include "train/data/data_scan.h"

namespace kbit::train {

/// `examples` is empty if the row is dropped.
struct LabelledRow : LabelledChat {
  /// These are as in Dataset.
  std::vector<int> labels;
  std::vector<float> margins;
  std::vector<PromptRow> prompts;

  /// The length of the prompt, if it leaves no room for an answer. Otherwise it is 0.
  std::int64_t long_prompt = 0;
  /// The length of the longest example before truncation.
  std::int64_t longest = 0;
  bool is_chat = false;
  /// Why the row is flagged as not to be trained, or empty.
  std::string skip_reason;
  /// The row as JSON, if it is to be saved.
  std::string text;
};

/// SFT's answers are labelled as serving would see them. All other kinds are tokenized as TRL does:
/// the prompt and each whole sequence on their own, with the longest common prefix as the prompt.
class RowLabeller {
 public:
  /// The arguments must outlive the labeller.
  RowLabeller(const DataOptions& options, const ModelText& model, const EndTokens& ends,
              const DataScan& scan);

  /// `keeps_rows` and `keeps_text` ask for `prompts` and `text`. Throws an Error if the row is bad.
  LabelledRow label(ParsedRow parsed, bool keeps_rows, bool keeps_text) const;

  /// The chat format, unless no row is a chat.
  std::optional<TrainingFormat> format;

 private:
  ChatSample for_format(ChatSample chat) const;
  TokenIds prompt_ids(const Sample& sample) const;
  /// With `closes_text`, plain text gets the EOS token unless it has it.
  TokenIds whole_ids(const Sample& sample, bool closes_text) const;
  void add_answers(const Sample& sample, LabelledRow& row) const;
  /// Adds an example for each of `sides`, all with the same prompt.
  void add_completions(std::initializer_list<const Sample*> sides, LabelledRow& row) const;
  /// Truncates or drops the examples that exceed `max_length`.
  void cut(LabelledRow& row) const;

  const DataOptions& options_;
  const text::Tokenizer& tokenizer_;
  const EndTokens& ends_;
  const ClassLabels& classes_;
  std::optional<ChatLabeller> chats_;
};

}  // namespace kbit::train
