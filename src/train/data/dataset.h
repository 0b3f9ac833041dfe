// Turns data files into tokenized, labelled training examples.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "kbit/train.h"
#include "runtime/example.h"
#include "text/chat/chat_format.h"
#include "text/tokenizer/tokenizer.h"
#include "train/data/data_record.h"
#include "train/data/row_kind.h"

namespace kbit::train {

/// The tokenizer, chat format and EOS tokens that the model is served with.
struct ModelText {
  std::shared_ptr<const text::Tokenizer> tokenizer;
  std::optional<text::ChatFormat> chat;
  /// The EOS ids in the model's configs. The tokenizer's own need not be listed.
  std::vector<TokenId> end_ids;
  /// The setting that `chat` was loaded with.
  bool allow_special_tokens = false;
};

/// `max_length` must be set.
struct DataOptions : RowFormat {
  RowKind kind = RowKind::answers;
  /// Whether preference pairs are an error under `RowKind::answers`, because no method was named.
  /// Otherwise their chosen answers are read.
  bool refuses_pairs = false;
  /// Whether rows without answers are read as `RowKind::prompts`, in place of `RowKind::answers`.
  bool accepts_prompts = false;
  /// Whether preference pairs are read as `RowKind::pairs`, in place of `RowKind::answers`.
  bool accepts_pairs = false;
  /// Whether held-out and scored rows of any kind but `classes` fill `Dataset::prompts`.
  bool keeps_rows = false;
  /// The classes of an existing head, which labels then match by name or else by index. Empty means
  /// that the data defines the classes.
  std::vector<std::string> classes;
  /// Whether rows of `RowKind::classes` are read for inference, without labels or skip flags.
  bool ignores_labels = false;
  /// Whether a row of `RowKind::prompts` may keep its last answer, by `continue_final_message`.
  bool reads_prefills = false;
  std::vector<std::filesystem::path> files;
  std::vector<DatasetSource> datasets;
  /// Held-out rows come from `eval_files`, `eval_fraction` or a folder's validation split, if any.
  std::vector<std::filesystem::path> eval_files;
  double eval_fraction = 0;
  /// The seed of the split, of `max_samples` and of fractional weights.
  std::uint64_t seed = 42;
  /// Whether to fill `TrainingData::held_out_rows`.
  bool keeps_held_out_rows = false;
  /// Whether `files` are for evaluation, so that a folder means its held-out split.
  bool is_only_scored = false;
  /// Whether the rows are calibration text, which skips the checks on their training targets.
  bool is_calibration = false;
  /// The split of an earlier run. If set, only its held-out rows are read, into `train`.
  std::optional<Split> only_held_out;
  CompatVersion compat = kCurrentCompatVersion;
  int threads = 1;
};

/// A prompt as reward functions get it. Numbers keep their source text (see base/json_numbers.h).
struct PromptRow {
  /// A string for plain text, or the list of messages of a chat.
  Json prompt;
  /// An object of the row's other columns. If the row has a reference answer, but no column
  /// `answer` or `solution`, that is added as `answer`.
  Json columns;
};

struct Dataset {
  RowKind kind = RowKind::answers;
  /// The examples in file order. A row yields several if the template rewrites earlier turns.
  std::vector<Example> examples;
  /// For `labelled_completions` and `classes`, the label of each example.
  std::vector<int> labels;
  /// For `scored_pairs`, the column `margin` of each pair, or 0.
  std::vector<float> margins;
  /// For `prompts`, or with `keeps_rows`, the row of each example. The prompt is what precedes the
  /// example's last answer.
  std::vector<PromptRow> prompts;
  /// The number of rows, including the dropped ones.
  std::int64_t rows = 0;
  std::vector<RowNote> dropped;
  /// The rows that were kept, but truncated to `max_length`.
  std::vector<RowNote> truncated;

  std::int64_t tokens() const;
  std::int64_t trained_tokens() const;
  std::vector<std::int64_t> lengths() const;
  /// Describes the label of an example, or returns "" if this kind of row has none.
  std::string label_name(size_t example, std::span<const std::string> classes) const;
};

struct TrainingData {
  Dataset train;
  /// Empty if nothing is held out.
  Dataset held_out;
  /// For `RowKind::classes`, the name of each class.
  std::vector<std::string> classes;
  /// With `keeps_held_out_rows`, the held-out rows as JSON Lines that need no options to read.
  std::string held_out_rows;
  /// How the rows were read and split.
  DataRecord record;
  /// Whether any example of `train` went through a chat format. If not, all are plain text.
  bool trains_chats = false;
  /// Warnings for the user, including those about dropped and truncated rows.
  std::vector<std::string> notices;
  /// The fallback template, if one replaced the model's. It is saved with the adapter.
  std::string chat_template;
  /// A hash of the ids, the labels, the prompts' columns and the order of the examples in `train`.
  std::uint64_t digest = 0;
  std::uint64_t held_out_digest = 0;
};

/// Reads the files twice, on all threads, and keeps only token ids and labels. Throws an Error if
/// nothing is left to train on, or if too many rows are bad.
TrainingData prepare_data(const DataOptions& given, const ModelText& model);

/// Detokenizes `example`, with each span of trained tokens between `open` and `close`.
std::string preview(const Example& example, const text::Tokenizer& tokenizer,
                    std::string_view open = "⟦", std::string_view close = "⟧");

}  // namespace kbit::train
