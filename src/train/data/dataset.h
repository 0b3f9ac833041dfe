// Turns files of rows into the examples that are trained on.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kbit/train.h"
#include "runtime/example.h"
#include "text/chat/chat_format.h"
#include "text/tokenizer/tokenizer.h"
#include "train/data/data_record.h"

namespace kbit::train {

/// How a model reads and ends text when it is served.
struct ModelText {
  std::shared_ptr<const text::Tokenizer> tokenizer;
  std::optional<text::ChatFormat> chat;
  /// The ids at which the model's configs end an answer. The tokenizer's own need not be listed.
  std::vector<TokenId> end_ids;
  /// As `chat` was loaded with.
  bool allow_special_tokens = false;
};

/// `max_length` must be set.
struct DataOptions : RowFormat {
  std::vector<std::filesystem::path> files;
  /// Rows are held out by one of these two, or by a folder's split, or not at all.
  std::vector<std::filesystem::path> eval_files;
  double eval_fraction = 0;
  std::uint64_t seed = 42;
  /// Whether to fill `TrainingData::held_out_rows`.
  bool keeps_held_out_rows = false;
  /// Whether `files` are for scoring, so that a folder stands for its held-out split.
  bool is_only_scored = false;
  /// Whether the rows are only a sample of text, so that it does not matter what they would teach.
  bool is_calibration = false;
  /// An earlier run's split. Only the rows that it held out are read, as `TrainingData::train`.
  std::optional<Split> only_held_out;
  CompatVersion compat = kCurrentCompatVersion;
  int threads = 1;
};

struct Dataset {
  /// In file order. A row gives several where the template rewrites its history.
  std::vector<Example> examples;
  /// With those that were dropped.
  std::int64_t rows = 0;
  std::vector<RowNote> dropped;
  /// The rows that were kept, but lost their end to `max_length`.
  std::vector<RowNote> truncated;

  std::int64_t tokens() const;
  std::int64_t trained_tokens() const;
  std::vector<std::int64_t> lengths() const;
};

struct TrainingData {
  Dataset train;
  /// Empty if nothing is held out.
  Dataset held_out;
  /// On request, those rows as JSON Lines, which can be read without options.
  std::string held_out_rows;
  /// How the rows were read and split.
  DataRecord record;
  /// Whether any example of `train` went through a chat format. If not, all are plain text.
  bool trains_chats = false;
  /// Sentences for the user, which cover the dropped and truncated rows too.
  std::vector<std::string> notices;
  /// Unless empty, the Jinja template that stood in for the model's. It belongs with the adapter.
  std::string chat_template;
  /// Changes with any id or label of `train`, and with the order of its examples.
  std::uint64_t digest = 0;
  std::uint64_t held_out_digest = 0;
};

/// Reads the files twice, on all threads, and keeps only ids. Throws an Error if nothing is left
/// to train on, or if too many rows are bad.
TrainingData prepare_data(const DataOptions& options, const ModelText& model);

/// The text of `example`, with each run of trained tokens between `open` and `close`.
std::string preview(const Example& example, const text::Tokenizer& tokenizer,
                    std::string_view open = "⟦", std::string_view close = "⟧");

}  // namespace kbit::train
