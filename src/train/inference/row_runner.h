// Runs a model on a stream of rows, and gives the columns to add to each.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/json.h"
#include "runtime/model_state.h"

namespace kbit::train {

class RowRunner {
 public:
  /// Receives the columns of the row at `index`. Rows finish in any order.
  using OnResult = std::function<void(std::int64_t index, const Json& columns)>;

  virtual ~RowRunner() = default;

  /// The columns that a result has, with the values of a row that failed.
  virtual Json failed_columns() const = 0;
  /// The settings that the results depend on, by name.
  virtual Json settings() const = 0;
  /// `prompt` is plain text or a conversation. Throws an Error if the model cannot take it.
  virtual void submit(std::int64_t index, Json prompt, std::uint64_t seed) = 0;
  /// The number of submitted rows that have no result yet.
  virtual size_t unfinished() const = 0;
  /// Does some of the work, and returns the number of tokens that it generated.
  virtual std::int64_t step(const OnResult& on_result) = 0;
};

/// Returns a runner that classifies if the model has a score head, and otherwise generates.
std::unique_ptr<RowRunner> make_row_runner(Model::State& model, const GenerateOptions& options);

}  // namespace kbit::train
