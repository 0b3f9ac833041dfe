// The groups that make up each options struct. These are also the keywords of the Python package.
#pragma once

#include <string_view>
#include <vector>

#include "options/groups.h"

namespace kbit::options {

/// How far a command takes the model. The loading options for later stages have no effect in it.
enum class Stage {
  tokenizer,
  /// The command converts the weights, but never runs them.
  weights,
  running,
};

void append(Table& table, const Table& more);

Table table_of(LoadOptions& o, Stage stage = Stage::running);
Table table_of(GenerateOptions& o);
Table table_of(EvalOptions& o);
Table table_of(EmbedOptions& o);
/// Leaves out the loading options, since Python evaluates a model that is loaded already.
Table table_of(RowEvalOptions& o);
/// This adds the loading options, for models that are given by name.
Table comparison_table(RowEvalOptions& o);
Table table_of(TrainOptions& o);
Table table_of(QuantizeOptions& o, Stage stage = Stage::running);
Table table_of(MergeOptions& o, Stage stage = Stage::running);
Table table_of(ExportOptions& o, Stage stage = Stage::running);

struct NamedTable {
  std::string_view name;
  Table table;
};

/// Returns the table of each class in `kbit.options`. These tables are only for describing.
const std::vector<NamedTable>& python_tables();

}  // namespace kbit::options
