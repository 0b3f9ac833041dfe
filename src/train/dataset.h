// Turns files of rows into the examples that are trained on.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "text/chat_format.h"
#include "text/tokenizer.h"
#include "train/example.h"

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

struct DataOptions {
  std::vector<std::filesystem::path> files;
  /// Rows are held out by one of these two, or not at all.
  std::vector<std::filesystem::path> eval_files;
  double eval_fraction = 0;
  std::uint64_t seed = 42;

  /// The columns of a question and its answer, or of plain text. Empty means to detect them.
  std::string prompt_field;
  std::string completion_field;
  std::string dataset_text_field;

  std::int64_t max_length = 2048;
  bool assistant_only_loss = true;
  bool completion_only_loss = true;
  /// The spelling of the token that ends a row. Empty means the tokenizer's.
  std::string eos_token;
};

struct DroppedRow {
  /// The line in its file, from 1.
  std::int64_t row = 0;
  std::string reason;
  std::string file;
};

struct Dataset {
  /// In file order. A row gives several where the template rewrites its history.
  std::vector<Example> examples;
  /// With those that were dropped.
  std::int64_t rows = 0;
  std::vector<DroppedRow> dropped;
  /// The rows that were kept, but lost their end to `max_length`.
  std::int64_t truncated = 0;

  std::int64_t tokens() const;
  std::int64_t trained_tokens() const;
  std::vector<std::int64_t> lengths() const;
};

struct TrainingData {
  Dataset train;
  /// Empty if nothing is held out.
  Dataset held_out;
  /// Sentences for the user, which cover the dropped and truncated rows too.
  std::vector<std::string> notices;
  /// Unless empty, the Jinja template that stood in for the model's. It belongs with the adapter.
  std::string chat_template;
  /// The special tokens that occur in `train`.
  std::set<TokenId> special_ids;
  /// Changes with any id or label of `train`, and with the order of its examples.
  std::uint64_t digest = 0;
};

/// Throws an Error if nothing is left to train on, or if too many rows are bad.
TrainingData prepare_data(const DataOptions& options, const ModelText& model);

/// The text of `example`, with each run of trained tokens between `open` and `close`.
std::string preview(const Example& example, const text::Tokenizer& tokenizer,
                    std::string_view open = "⟦", std::string_view close = "⟧");

}  // namespace kbit::train
