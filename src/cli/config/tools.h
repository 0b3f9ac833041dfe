// The trainers whose config files kbit reads, and the rules that they have in common.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "cli/config/translation.h"

namespace kbit::cli::keys {

extern const Tool kTrl;
extern const Tool kAxolotl;
extern const Tool kLlamaFactory;

/// The keys of transformers' TrainingArguments, on which all three tools are built.
KeyRules trainer_rules();

void read_optimizer(Translation& t, const ConfigKey& key);
void read_scheduler(Translation& t, const ConfigKey& key);
/// Reads a key that asks for the loss on prompts too.
void train_on_prompts(Translation& t, const ConfigKey& key);
/// Reads a key that holds out a fraction of the rows, or from 1 up a number of them.
void read_held_out_size(Translation& t, const ConfigKey& key);
/// Reads a key that names one of the tool's built-in chat templates.
void use_own_chat_template(Translation& t, const ConfigKey& key);
/// Reads a key that names an adapter to train further.
void continue_adapter(Translation& t, const ConfigKey& key);
/// Warns if the run has LoRA+, whose separate learning rate for embeddings kbit lacks.
void check_loraplus(Translation& t, const std::vector<std::string>& modules);
/// Whether the file has any of these keys.
bool has_any_key(const ConfigSection& file, std::initializer_list<std::string_view> names);

/// These return Jinja expressions: a string literal, and a cell of the row.
std::string jinja_string(std::string_view text);
std::string jinja_column(std::string_view name);

/// Returns the entries of `--datasets` for a data set whose `data_files` or `data_dir` select a
/// part of its `path`. `source` has the other keys.
std::vector<Json> sources_of_files(Translation& t, const ConfigSection& dataset,
                                   const Json& source);
/// Returns the entries of `--datasets` for a key that lists data sets.
using SourceReader = std::vector<Json> (*)(Translation& t, const ConfigKey& list);
/// Sets `--datasets` and `--eval-data`, except where the command line gives other data.
void set_datasets(Translation& t, const ConfigKey& train_key, const ConfigKey& eval_key,
                  SourceReader read);

/// Reads Axolotl's `datasets` and `test_datasets`.
void read_axolotl_datasets(Translation& t);
/// Reads Axolotl's `chat_template`, which the file and each of its data sets may have.
void read_axolotl_chat_template(Translation& t, const ConfigKey& key);

}  // namespace kbit::cli::keys
