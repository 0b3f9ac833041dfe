// Streams the rows of data files as prompts, for batch inference.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "base/error.h"
#include "train/data/dataset.h"

namespace kbit::train {

struct StreamedPrompt {
  std::string file;
  std::int64_t line = 0;
  /// The row as it is in the file, or null if it cannot be parsed. Numbers keep their source text.
  Json row;
  /// A string for plain text. For a chat it is a request, with `messages` and any of `tools`,
  /// `documents` and `chat_template_kwargs`. A last answer in the row is left out.
  Json prompt;
  /// Why the row has no prompt, if it is bad.
  std::optional<Error> fault;
};

/// Passes each row to `use`, in file order and on the calling thread, and logs any warnings. Rows
/// are read as `RowKind::prompts`, but do-not-train flags, weights and `max_length` are ignored.
/// Memory does not grow with the data, except by a hash for each row under a slice or a sample.
void stream_prompts(DataOptions options, const std::function<void(StreamedPrompt)>& use);

}  // namespace kbit::train
