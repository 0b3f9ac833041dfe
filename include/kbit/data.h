// How data files are read. Each field is the command-line option of the same name.
#pragma once

#include <optional>
#include <string>

namespace kbit {

/// For `max_length`: a row may be as long as the model's context.
inline constexpr int kWholeRows = -1;

/// How a row's columns become a prompt and a completion.
struct ColumnOptions {
  /// JSON objects from a name in the data to the name that kbit reads: for columns, for the keys of
  /// messages, and for roles. They apply before all other options.
  std::string rename_columns;
  std::string rename_message_keys;
  std::string rename_roles;
  /// The columns to read. Empty means to detect them.
  std::string prompt_field;
  std::string completion_field;
  std::string dataset_text_field;
  /// Jinja templates over a row's columns, in place of `prompt_field` and `completion_field`.
  std::string prompt_template;
  std::string completion_template;
  /// In a row of plain text, the completion is what follows the last occurrence of this marker.
  std::string response_template;
  /// The system message of each chat that has none.
  std::string system;
  /// Whether a prompt and a completion that are texts stay plain text, and do not become a chat.
  bool raw = false;
};

/// An entry of `datasets`. If it names columns or templates, those of the run do not apply to it.
/// Any other option that it leaves empty is the run's.
struct DatasetSource : ColumnOptions {
  /// A file, a folder or a hub data set.
  std::string path;
  /// These stand for `dataset_train_split` and `dataset_config`. A split may end in a slice, as in
  /// "train[:20%]".
  std::string split;
  std::string name;
  /// Reads a seeded sample of this many rows. 0 means all.
  int max_samples = 0;
  /// How often an epoch has each training row. A fraction selects a seeded sample of the rows.
  double weight = 1;
};

/// How files become examples.
struct RowFormat : ColumnOptions {
  /// The files' encoding, under a name that iconv knows. Empty means UTF-8. A file's byte-order
  /// mark overrides it.
  std::string data_encoding;
  /// What counts as a row of a text file: "line" (the default) or "paragraph".
  std::string sample_by;
  /// The configuration of a hub dataset.
  std::string dataset_config;
  /// The splits to use. In a folder, they are words in the files' names. Empty means the usual
  /// ones.
  std::string dataset_train_split;
  std::string dataset_test_split;
  /// More bad rows than this fraction are an error. Unset means 1%, or 4 rows if that is more.
  std::optional<double> max_bad_fraction;
  /// Reads a seeded sample of this many rows. 0 means all.
  int max_samples = 0;
  /// Leaves out each row that equals an earlier one in all of its columns.
  bool dataset_exact_deduplication = false;
  /// The token that ends each row. Empty means the tokenizer's EOS token.
  std::string eos_token;
  /// Rows are truncated to this many tokens. 0 means 2048, or the model's context if that is
  /// shorter. See also kWholeRows.
  int max_length = 0;
  /// What happens to a longer row: "truncate" or "drop".
  std::string excess_length_strategy = "truncate";
  bool assistant_only_loss = true;
  bool completion_only_loss = true;
};

}  // namespace kbit
