#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "train/data/dataset.h"
#include "train/data/sample.h"

namespace kbit::train {

/// A row as a RowReader understands it, before it is tokenized.
struct ParsedRow {
  /// Returns a row that reads back as this one under `kind`, without any option.
  Json as_json(RowKind kind) const;
  /// Returns the row as reward functions get it. For a chat, the prompt is its first `messages`.
  PromptRow as_prompt(size_t messages) const;

  /// Of a pair, this is the chosen side, and both sides have the same prompt.
  Sample sample;
  std::optional<Sample> rejected;
  /// The columns that identified the schema, such as "question and answer".
  std::string schema;
  /// The non-empty columns that the sample does not use.
  std::vector<std::string> unused;
  /// Why the row is excluded from training, or empty. If it is set, only a prompt is still read.
  std::string skip_reason;
  /// Whether the schema is one column of plain text.
  bool is_text = false;
  /// Whether the row has a rejected answer that SFT leaves out.
  bool omits_rejected = false;
  /// Whether a prompt and its answer are plain text only because of their columns' names.
  bool is_plain_by_default = false;

  /// For SFT, the column `label` if the row has one beside its answer. For KTO, a boolean. For a
  /// classifier, the label as a string.
  Json label;
  /// The name that another column gives to a classifier's numeric label, or empty.
  std::string label_name;
  float margin = 0;
  /// `PromptRow::columns`, if the options ask for it.
  Json columns;
};

}  // namespace kbit::train
